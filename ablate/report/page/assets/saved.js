// A saved page finds its parts in itself.

const { status: savedStatus, results, fronts, cards } = data.saved;

async function getPart(name, { cost, model }) {
  if (name === "front") return Object.hasOwn(fronts, cost) ? fronts[cost] : fronts[data.saved.cost];
  if (name === "card") return { card: Object.hasOwn(cards, model) ? cards[model] : null };
  return name === "results" ? results : { ...savedStatus, run: "", others: [], results: {}, versions: {} };
}

function showRuns() {}

function showRefusals() {}

function start() {
  return refresh();
}
