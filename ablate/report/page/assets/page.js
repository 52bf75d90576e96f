// Bringing the page to the view in its address, and what changes that view.

class Unavailable extends Error {}

const asked = {}; // the latest request for each part
let current = null; // the status that is shown
let refreshes = 0;

// Get and show a part, unless that is done already. An answer that a later request has overtaken is dropped.
function load(name, query, version, show) {
  const key = JSON.stringify([query, version]);
  if (asked[name]?.key === key) return asked[name].done;
  const request = { key };
  asked[name] = request;
  request.done = getPart(name, query).then((part) => {
    if (asked[name] !== request) return asked[name]?.done;
    if (part.runs) showRuns(part.runs);
    if (!part.error) return show(part);
    delete asked[name];
    throw new Unavailable(part.error);
  });
  return request.done;
}

function showNotice(text, isStale = false) {
  byId("notice").textContent = text;
  document.body.classList.toggle("stale", isStale);
}

function showStatus(status) {
  if (current && current.run !== status.run) {
    for (const slot of ["above", "beside", "below", "listed", "last"]) [...byId(slot).children].forEach(removeSection);
    for (const section of ["pareto", "model"]) byId(section).hidden = true;
  }
  current = status;
  changeView({ run: status.run }, false);
  showRuns(status.runs);
  document.title = `${status.name} · ablate`;
  byId("content").hidden = false;
  return showSlots(status.slots);
}

// The model in the address, or else the best within the budget.
function chosenModel() {
  const isThere = !view.of || current.others.includes(view.of); // an overlaid run can be deleted
  if (view.model && isThere) return { run: view.of || current.run, id: Number(view.model) };
  const best = bestWithin(front, view.budget) ?? front.choices[0];
  return best ?? (front.firstModel === null ? null : { run: current.run, id: front.firstModel });
}

function showChoice() {
  const chosen = chosenModel();
  showBudget(front, view.budget);
  marks = { chosen, budget: parseBudget(view.budget, front.isLatency) };
  placeMarks();
  const query = { run: chosen?.run ?? current.run, model: chosen?.id ?? -1 };
  const run = front.isOverlay || query.run !== current.run ? query.run : "";
  return load("card", query, [current.versions[query.run], run], ({ card }) => {
    byId("problem").textContent = front.problem || (chosen && !card ? `The run has no model ${view.model}.` : "");
    return showCard(card, run);
  });
}

async function showView() {
  const { run, others, results } = current;
  await load("front", { run, with: others, cost: view.cost }, results, async (part) => {
    await Promise.all([showFront(part, queryOf({ run, others, cost: part.cost })), showSlots(part.slots)]);
  });
  if (run !== current.run) return;
  showRefusals(front.refused);
  await showChoice();
  await load("results", { run }, results[run], (part) => showSlots(part.slots, run));
}

async function reportingFaults(action) {
  try {
    await action();
    showNotice(current.problem ?? "");
  } catch (error) {
    byId("content").hidden = current?.run !== view.run; // never one run's figures under another's name
    showNotice(error instanceof Unavailable ? error.message : `This page has a fault: ${error}`, true);
    if (!(error instanceof Unavailable)) console.error(error);
  }
}

async function refresh() {
  await reportingFaults(async () => {
    await load("status", { run: view.run, with: view.with }, ++refreshes, showStatus);
    await showView();
  });
  document.body.dataset.ready = "true";
}

function go(changes, step = true) {
  changeView({ cost: view.cost || (front?.cost ?? ""), ...changes }, step);
  const isAsLoaded = !("run" in changes || "with" in changes) && !document.body.classList.contains("stale");
  return isAsLoaded ? reportingFaults(showView) : refresh();
}

function choose({ run, id }, step = true) {
  return go({ model: String(id), of: run === current.run ? "" : run }, step);
}

// Typing or sliding is one step for Back, however many values it passes.
let isEditingBudget = false;

function editBudget(budget) {
  go({ budget, model: "", of: "" }, !isEditingBudget);
  isEditingBudget = true;
}

byId("axis").addEventListener("change", ({ target }) => go({ cost: target.value, budget: "" }));
byId("budget").addEventListener("input", ({ target }) => editBudget(target.value));
byId("budget-slider").addEventListener("input", ({ target }) => editBudget(budgetAt(front, target.value / target.max)));
for (const id of ["budget", "budget-slider"]) byId(id).addEventListener("change", () => (isEditingBudget = false));

plot.addEventListener("click", (event) => {
  const point = event.target.closest(".draglayer") && pointAt(event);
  if (point) choose(point);
});

byId("plot").addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || event.altKey || !front.choices.length) return;
  event.preventDefault();
  const at = front.choices.findIndex(({ run, id }) => id === marks.chosen?.id && run === marks.chosen.run);
  choose(front.choices[Math.max(0, Math.min(front.choices.length - 1, at + step))], false);
});

byId("content").addEventListener("click", async ({ target }) => {
  const heading = target.closest(".sortable th");
  if (heading) return sortBy(heading, heading.ariaSort === "ascending" ? "descending" : "ascending");
  const row = target.closest("[data-model]");
  if (!row || (!target.closest("button") && String(getSelection()))) return;
  await choose({ run: current.run, id: row.dataset.model });
  byId("model").focus({ preventScroll: true });
  byId("model").scrollIntoView();
});

addEventListener("popstate", () => {
  view = readAddress();
  refresh();
});

start();
