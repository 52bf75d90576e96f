// The view is in the address, as in #run=a&with=b&cost=flops&budget=3M&model=7&of=b, and nowhere else.

function queryOf(values) {
  const pairs = Object.entries(values).flatMap(([key, value]) => [value].flat().map((each) => [key, each]));
  return new URLSearchParams(pairs.filter(([, value]) => value !== "" && value !== null)).toString();
}

function readAddress() {
  const found = new URLSearchParams(location.hash.slice(1));
  const text = (key) => found.get(key) ?? "";
  const [run, cost, budget, model, of] = ["run", "cost", "budget", "model", "of"].map(text);
  return { run, with: found.getAll("with"), cost, budget, model, of };
}

let view = readAddress();

// A `step` is one that Back undoes.
function changeView(changes, step) {
  view = { ...view, ...changes };
  const hash = `#${queryOf(view)}`;
  try {
    if (hash !== (location.hash || "#")) history[step ? "pushState" : "replaceState"](null, "", hash);
  } catch {
    // A sandboxed frame may not change its address, and Safari limits how often a page does.
  }
}
