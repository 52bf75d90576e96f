// A live page asks the server for its parts, and for news only once the last answer is drawn.

const POLL_MS = 2000;
const SLOW_MS = 15_000;
const GIVE_UP_MS = 300_000;
const POLLS_PER_LISTING = 5;

async function getPart(name, query) {
  const slow = setTimeout(() => showNotice("The server is slow to answer, so this may be out of date."), SLOW_MS);
  try {
    const answer = await fetch(`parts/${name}?${queryOf(query)}`, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    if (answer.status === 401) return { error: "The server has a new token. Reload the page to enter it." };
    return answer.ok ? await answer.json() : { error: `The server failed (${answer.status}); see its terminal.` };
  } catch {
    return { error: "The server does not answer, so this is out of date. The page goes on when the server is back." };
  } finally {
    clearTimeout(slow);
  }
}

let shownRuns = "";

function showRuns(names) {
  const all = [...new Set([...names, view.run, ...view.with].filter(Boolean))].sort(collator.compare);
  if (shownRuns !== JSON.stringify([all, view.run])) {
    shownRuns = JSON.stringify([all, view.run]);
    const reason = () => Object.assign(element("span"), { className: "refusal" });
    const box = (value) => element("label", Object.assign(element("input"), { type: "checkbox", value }), value, reason());
    byId("run").replaceChildren(...all.map((name) => new Option(name, name)));
    byId("others").replaceChildren(...all.filter((name) => name !== view.run).map(box));
  }
  byId("run").value = view.run;
  for (const box of byId("others").querySelectorAll("input")) box.checked = view.with.includes(box.value);
  byId("overlay").hidden = all.length < 2;
  byId("save").hidden = !names.includes(view.run);
  byId("save").href = `report?${queryOf({ run: view.run })}`;
}

// Each is a run and why it is not overlaid.
function showRefusals(refused) {
  const reasons = new Map(refused);
  for (const box of byId("others").querySelectorAll("input")) {
    const note = box.parentNode.querySelector(".refusal");
    const reason = reasons.get(box.value) ?? "";
    if (reason && reason !== note.textContent) byId("overlay").open = true;
    note.textContent = reason;
  }
}

async function start() {
  byId("run").addEventListener("change", ({ target }) => {
    const others = view.with.filter((name) => name !== target.value);
    go({ run: target.value, with: others, cost: "", budget: "", model: "", of: "" });
  });
  byId("others").addEventListener("change", () => {
    const others = [...byId("others").querySelectorAll(":checked")].map((box) => box.value);
    go({ with: others, ...(view.of && !others.includes(view.of) ? { model: "", of: "" } : {}) });
  });
  for (let poll = 0; ; poll++) {
    const started = performance.now();
    await refresh();
    if (poll % POLLS_PER_LISTING === 0) {
      await load("listing", {}, poll, (part) => showSlots(part.slots)).catch(() => {}); // `refresh` tells of faults
    }
    // A server that takes long gets as long a rest: it may share its cores with the training.
    const rest = Math.min(Math.max(POLL_MS, performance.now() - started), 3 * POLL_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
  }
}
