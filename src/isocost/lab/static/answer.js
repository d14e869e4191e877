// Asks the question that the address holds, and shows the reply. Every number is the server's.

import { drawCharts } from "/charts.js";
import { settings } from "./address.js";
import { fieldsOf, markFaults, showSettings } from "./controls.js";
import { ask } from "./server.js";

const TYPING_PAUSE_MS = 350;
const answer = document.getElementById("answer");

let shown = null;
let isAsking = false;
let typing;

export function notify(message = "") {
  Object.assign(document.getElementById("notice"), { textContent: message, hidden: !message });
}

export function setBusy(isBusy) {
  answer.ariaBusy = isBusy;
}

// A control that the text names in quotes becomes a button that leads to it.
function linkControls() {
  const names = new Map(fieldsOf().map(({ dataset }) => [`“${dataset.label}”`, dataset.name]));
  for (const text of answer.querySelectorAll("li, dd, p, td:first-child")) {
    for (const node of [...text.childNodes].filter((it) => it.data?.includes("“"))) {
      const link = (label) =>
        Object.assign(document.createElement("button"), {
          className: "control",
          value: names.get(label),
          textContent: label,
        });
      node.replaceWith(
        ...node.data.split(/(“.*?”)/).map((part) => (names.has(part) ? link(part) : part)),
      );
    }
  }
}

function showHtml({ html = "", next }) {
  const switched = [...answer.querySelectorAll("input:checked")];
  answer.innerHTML = html;
  for (const { name, dataset } of switched)
    answer
      .querySelector(`[name="${name}"][data-view="${dataset.view}"]`)
      ?.setAttribute("checked", "");
  linkControls();
  if (next) {
    const link = Object.assign(document.createElement("a"), {
      className: "offer",
      href: next.href,
      textContent: next.label,
    });
    answer.querySelector(".commands").append(link);
  }
}

async function show(reply) {
  // The server spells the address as the controls do.
  if (reply.address) history.replaceState(null, "", `?${reply.address}`);
  shown = String(settings());
  const editing =
    document.activeElement.matches("input:not([type])") && document.activeElement.closest(".field");
  showSettings({ editing, ...reply });
  markFaults(reply.faulty);
  if (!reply.html) notify(reply.error);
  document.getElementById("toolbar").inert = Boolean(reply.error);
  if (!reply.error) document.body.classList.toggle("priced", reply.isPriced);
  answer.dataset.architecture = reply.architecture ?? "";
  document.getElementById("status").textContent = reply.headline ?? reply.error;
  // Holding the height keeps the reader's place while the charts are drawn.
  answer.style.minHeight = `${answer.offsetHeight}px`;
  showHtml(reply);
  answer.classList.remove("stale");
  await drawCharts();
  answer.style.minHeight = "";
}

// One question at a time. A reply to an address that has since changed is not shown.
async function catchUp() {
  typing = null;
  if (isAsking) return;
  isAsking = true;
  try {
    while (shown !== String(settings()) && !typing) {
      const asked = String(settings());
      const reply = await ask(`/answer?${asked}`);
      if (asked === String(settings())) await show(reply);
    }
  } finally {
    isAsking = false;
    if (!typing) setBusy(false);
    if (shown === String(settings())) answer.classList.remove("stale");
  }
}

export function refresh({ isTyping = false, again = false } = {}) {
  clearTimeout(typing);
  if (again) shown = null;
  answer.classList.toggle("stale", shown !== String(settings()));
  setBusy(true);
  if (isTyping) typing = setTimeout(catchUp, TYPING_PAUSE_MS);
  else catchUp();
}
