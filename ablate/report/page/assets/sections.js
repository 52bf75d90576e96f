// Sections come as HTML that Jinja has escaped. One is replaced only if it changed, and keeps what the user did to it.

const shownHtml = new WeakMap();
const collator = new Intl.Collator("en", { numeric: true });

function sortBy(heading, order) {
  const body = heading.closest("table").tBodies[0];
  const sign = order === "ascending" ? 1 : -1;
  for (const other of heading.parentNode.cells) other.ariaSort = other === heading ? order : null;
  const rows = [...body.rows].map((row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, text: cell.textContent, value: Number(cell.dataset.value), missing: cell.textContent === "–" };
  });
  rows.sort((a, b) => a.missing - b.missing || sign * (a.value - b.value || collator.compare(a.text, b.text)));
  body.replaceChildren();
  for (const { row } of rows) body.append(row);
}

function replaceSection(old, fresh) {
  const twins = (selector) => {
    const others = fresh.querySelectorAll(selector);
    return [...old.querySelectorAll(selector)].map((node, at) => [node, others[at]]).filter(([, twin]) => twin);
  };
  const scrolled = twins(".scroll, .in-training").map(([node, twin]) => [twin, node.scrollLeft, node.scrollTop]);
  const focused = old.contains(document.activeElement) ? document.activeElement : null;
  for (const [node, twin] of twins("details")) twin.open = node.open;
  const sorted = old.querySelector("th[aria-sort]");
  const heading = [...fresh.querySelectorAll("th")].find((node) => node.textContent === sorted?.textContent);
  if (heading) sortBy(heading, sorted.ariaSort);
  for (const [node, twin] of twins(".figure > *")) twin.replaceWith(node);
  old.replaceWith(fresh);
  for (const [node, left, top] of scrolled) node.scrollTo(left, top);
  const controls = focused ? [...fresh.querySelectorAll(focused.tagName)] : [];
  controls.find((node) => node.textContent === focused.textContent)?.focus({ preventScroll: true });
}

// A section with no `html` is in the page already.
function placeSection({ id, html }) {
  const old = byId(id);
  if (html === null || (old && shownHtml.get(old) === html)) return old;
  const template = document.createElement("template");
  template.innerHTML = html;
  const fresh = template.content.firstElementChild;
  shownHtml.set(fresh, html);
  if (old) replaceSection(old, fresh);
  return fresh;
}

function removeSection(section) {
  section.querySelectorAll(".js-plotly-plot").forEach((node) => Plotly.purge(node));
  section.remove();
}

async function showSlots(slots, revision) {
  for (const [name, sections] of Object.entries(slots)) {
    const slot = byId(name);
    const nodes = sections.map(placeSection);
    [...slot.children].filter((node) => !nodes.includes(node)).forEach(removeSection);
    nodes.forEach((node, at) => slot.children[at] === node || slot.insertBefore(node, slot.children[at] ?? null));
  }
  for (const { id, figure } of Object.values(slots).flat()) {
    if (!figure) continue;
    await new Promise((resolve) => setTimeout(resolve)); // so that the page answers between figures
    if (byId(`${id}-figure`)) await draw(byId(`${id}-figure`), figure, revision);
  }
}
