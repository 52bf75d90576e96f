// Budgets, read as a study file reads them, and with one comma too. tests/report checks this against `parse_quantity`.

// Infinity for none, and NaN for what is no budget.
function parseBudget(text, isLatency) {
  let typed = text.trim().toLowerCase().replaceAll("_", "");
  if (!typed) return Infinity;
  // In a latency, or before a prefix as in 1,500k, a comma could be a decimal mark.
  if (!isLatency && /^[1-9]\d{0,2}(,\d{3})+\s*(flops?|macs?|params?)?$/.test(typed)) typed = typed.replaceAll(",", "");
  const units = isLatency ? { "": 1, us: 1e-3, µs: 1e-3, ms: 1, s: 1e3 } : data.multipliers;
  const noun = isLatency ? "" : "(?:flops?|macs?|params?)?";
  const match = typed.match(new RegExp(`^(${data.number})\\s*(${Object.keys(units).join("|")})\\s*${noun}$`));
  if (!match) return NaN;
  const value = match[1] * units[match[2]];
  return isLatency ? Number(value.toPrecision(15)) : Math.round(value);
}

// Scores on different data sets do not compare, so each has a best of its own.
function bestOfEachDataset(front, text) {
  const budget = parseBudget(text, front.isLatency);
  const best = new Map();
  for (const model of front.choices.filter((model) => model.cost <= budget)) {
    if (!(best.get(model.dataset)?.score >= model.score)) best.set(model.dataset, model);
  }
  return [...best.values()];
}

const bestWithin = (front, text) => bestOfEachDataset(front, text)[0] ?? null;

// A cost is shown rounded, so a model can seem to fit that does not.
function nearMisses(front, text) {
  const budget = parseBudget(text, front.isLatency);
  const seemsToFit = (model) => parseBudget(model.shown, front.isLatency) <= budget;
  const missed = front.choices.filter((model) => model.cost > budget && seemsToFit(model));
  return missed.map((model) => `. ${model.exact}`).join("");
}

function budgetAnswer(front, text) {
  if (front.whyNoBest) return front.whyNoBest;
  const best = bestOfEachDataset(front, text);
  const heading = (text.trim() ? "Best within the budget" : "Best") + (best[0]?.dataset ? ", on each data set" : "");
  if (best.length) return `${heading}: ${best.map((model) => model.text).join("; ")}`;
  if (!front.choices.length) return "No complete model has this cost.";
  if (!Number.isNaN(parseBudget(text, front.isLatency))) return `Nothing fits. The cheapest is ${front.choices[0].text}`;
  return `Type a budget such as ${front.isLatency ? "2.5 ms" : "45.2k, 3M or 3,000,000"}.`;
}

// The slider is logarithmic, from just below the front's cheapest model to just above its dearest.
function sliderRange({ choices }) {
  return [Math.log(choices[0].cost / 1.1), Math.log(choices.at(-1).cost * 1.1)];
}

function budgetAt(front, share) {
  if (share >= 1) return "";
  const [low, high] = sliderRange(front);
  const value = Math.exp(low + share * (high - low));
  const prefix = front.isLatency ? "" : (["t", "g", "m", "k"].find((each) => value >= data.multipliers[each]) ?? "");
  const unit = front.isLatency ? "ms" : prefix === "k" ? "k" : prefix.toUpperCase();
  return `${Number((value / data.multipliers[prefix]).toPrecision(3))} ${unit}`.trim();
}

function showBudget(front, text) {
  const slider = byId("budget-slider");
  const budget = parseBudget(text, front.isLatency);
  if (byId("budget").value !== text) byId("budget").value = text;
  byId("best").textContent = budgetAnswer(front, text) + (front.whyNoBest ? "" : nearMisses(front, text));
  slider.disabled = !front.choices.length;
  if (slider.disabled || Number.isNaN(budget) || document.activeElement === slider) return;
  const [low, high] = sliderRange(front);
  slider.value = slider.max * Math.max(0, Math.min(1, (Math.log(budget) - low) / (high - low)));
}
