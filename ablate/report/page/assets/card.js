// The chosen model's card. Users' text is only ever set as text.

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function fillTable(table, headings, rows) {
  const row = (tag, cells) => element("tr", ...cells.map((cell) => element(tag, cell)));
  table.replaceChildren(element("thead", row("th", headings)), element("tbody", ...rows.map((cells) => row("td", cells))));
}

function showClasses(classes) {
  const box = byId("model-classes");
  box.hidden = !classes;
  if (!classes) return;
  fillTable(box.querySelector("table"), classes.columns, classes.rows);
  classes.rows.forEach(([, , ...counts], row) => {
    const total = counts.reduce((sum, count) => sum + count, 0) || 1;
    const cells = box.querySelector("tbody").rows[row].cells;
    counts.forEach((count, column) => {
      cells[column + 2].style.background = `rgb(${row === column ? "0 114 178" : "213 94 0"} / ${count / total / 2})`;
    });
  });
  box.querySelector(".note").textContent = classes.note;
}

let shownCard = "";

// `run` is given where several are on the plot.
async function showCard(card, run) {
  byId("model").hidden = !card;
  const content = JSON.stringify([card, run]);
  if (!card || content === shownCard) return; // or an update would drop the text that the user has selected
  shownCard = content;
  const name = run ? `${card.name} of ${run}` : card.name;
  byId("model-name").textContent = name;
  byId("model-where").textContent = card.where;
  if (byId("model-yaml").textContent !== card.yaml) byId("model-yaml").textContent = card.yaml;
  byId("model-facts").replaceChildren(...card.facts.flatMap(([what, value]) => [element("dt", what), element("dd", value)]));
  fillTable(byId("model-stages"), card.stages[0] ?? [], card.stages.slice(1));
  showClasses(card.classes);
  byId("model-curve").hidden = !card.curves.length;
  const isShort = card.curves.every((curve) => curve.x.length <= 10); // then ticks could fall between epochs
  const layout = { ...front.curveLayout, xaxis: { ...front.curveLayout.xaxis, dtick: isShort ? 1 : null } };
  if (card.curves.length) await draw(byId("model-curve"), { data: card.curves, layout }, name);
}
