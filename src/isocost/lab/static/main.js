// What the user does becomes a new address, and the page follows the address.

import { download } from "/charts.js";
import { announce, go, onChange, setAll, settings, viewOf } from "./address.js";
import { notify, refresh, setBusy } from "./answer.js";
import {
  addInput,
  fieldNamed,
  fieldsOf,
  kindsOf,
  reveal,
  showSettings,
  valuesOf,
} from "./controls.js";
import { addFiles, isRuns, listFiles, removeFile } from "./files.js";
import { inView, startOf, withColumn, withGoal, withSetting } from "./moves.js";
import { ask } from "./server.js";

// The keystrokes of one value, like the stops of one drag, are one step of the history.
let unfinished = null;

function edit(input) {
  const field = input.closest(".field");
  const values = input.dataset.stops
    ? [input.dataset.stops.split(" ")[input.value].replace(/^-$/, "")]
    : valuesOf(field);
  const query = settings();
  // A bare shape would be dense. One that is typed into a search of mixtures stays in that search.
  const { architecture } = document.getElementById("answer").dataset;
  const isFirstShape =
    ["model", "shapes"].includes(field.dataset.name) && !query.has("architecture");
  if (isFirstShape && architecture && architecture !== "dense")
    query.set("architecture", architecture);
  go(withSetting(query, field.dataset.name, values), {
    replace: unfinished === input,
    cause: input,
  });
  unfinished = input;
}

// Each file goes to the control that asked for it, or else to the first that takes its kind.
function place(query, kind, keys, asker) {
  const views = [viewOf(query), ...[...document.forms].map((form) => form.dataset.view)];
  const field = [asker, ...views.flatMap(fieldsOf)].find(
    (it) => it && it.dataset.name !== "overlay" && kindsOf(it).includes(kind),
  );
  const next = inView(query, field.closest("form").dataset.view, { isRuns });
  const repeats = field.querySelector(".another");
  if (kind === "runs" || repeats || keys.length === 1)
    return withSetting(next, field.dataset.name, repeats ? keys : [keys.join()]);
  throw new Error(`“${field.dataset.label}” takes one file. Choose it from the list.`);
}

async function add(files, asker) {
  if (!files.length) return;
  setBusy(true);
  const replies = await addFiles(files, asker && files.length === 1 ? kindsOf(asker)[0] : "");
  const errors = replies.map((it) => it.error).filter(Boolean);
  let query = settings();
  for (const [kind, added] of Map.groupBy(
    replies.filter((it) => it.key),
    (it) => it.kind,
  )) {
    try {
      query = place(query, kind, [...new Set(added.map((it) => it.key))], asker);
    } catch (error) {
      errors.push(error.message);
    }
  }
  go(query);
  refresh({ again: true });
  notify(errors.length ? `${errors.join(" ")} The answer below does not use it.` : "");
}

async function remove(key) {
  setBusy(true);
  await removeFile(key);
  const query = settings();
  for (const name of new Set(query.keys())) {
    const without = query.getAll(name).map((value) =>
      value
        .split(",")
        .filter((it) => it !== key)
        .join(),
    );
    withSetting(query, name, without);
  }
  go(query);
  refresh({ again: true });
}

// Files are made from the address as it is now, whatever answer is still on the page.
async function fetched(path) {
  const reply = await ask(`${path}?${settings()}`);
  notify(reply.error);
  return (
    reply.file &&
    new File([reply.file], reply.headers.get("content-disposition").match(/"(.*)"/)[1], {
      type: reply.file.type,
    })
  );
}

async function save(path) {
  const file = await fetched(path);
  if (file) download(file.name, file, file.type);
}

function pin(isPinned) {
  const [query, plan] = [settings(), settings()];
  plan.delete("pin");
  setAll(query, "pin", [isPinned && String(plan)]);
  go(query);
}

const CLICKS = {
  "[data-opens]": ({ dataset }) =>
    go(inView(settings(), dataset.opens, { withLaw: "withLaw" in dataset, isRuns })),
  ".another": (button) => addInput(button.closest(".field")).focus(),
  "button.control": (button) => reveal(fieldNamed(button.value)).focus(),
  "#files li button": (button) => remove(button.value),
  "a[href^='?']": (link) => go(new URLSearchParams(link.search)),
  "a[href^='/']": (link) => save(link.pathname),
  "#pin": () => pin(true),
  "#unpin": () => pin(false),
  "#follow-plan": async () => add([await fetched("/result.json")].filter(Boolean)),
  "#copy-command": async (button) => {
    const file = await fetched("/command.sh");
    if (!file) return;
    await navigator.clipboard.writeText((await file.text()).trim());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy the command"), 1500);
  },
};

document.addEventListener("click", (event) => {
  const selector = Object.keys(CLICKS).find((it) => event.target.matches(it));
  if (!selector || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  CLICKS[selector](event.target);
});

document.addEventListener("input", ({ target }) => {
  if (target.name === "goal") go(withGoal(settings(), target.value));
  else if (target.dataset.header) go(withColumn(settings(), target.dataset.header, target.value));
  else if (target.closest(".field") && target.type !== "file") edit(target);
});

document.addEventListener("change", ({ target }) => {
  unfinished = null;
  if (target.type === "text") refresh();
  if (target.type !== "file") return;
  add([...target.files], target.closest(".field"));
  target.value = "";
});

document.addEventListener("submit", (event) => event.preventDefault());
addEventListener("popstate", () => (unfinished = null));
addEventListener("dragover", (event) => event.preventDefault());
addEventListener("drop", (event) => {
  event.preventDefault();
  add([...event.dataTransfer.files], event.target.closest?.(".field"));
});

onChange((cause) => {
  const query = settings();
  const isTyping = cause?.type === "text";
  notify();
  showSettings({ editing: isTyping && cause.closest(".field") });
  for (const link of document.querySelectorAll("[data-path]"))
    link.href = `${link.dataset.path}?${query}`;
  document.body.classList.toggle("pinned", query.has("pin"));
  refresh({ isTyping });
});

await listFiles();
if ([...settings().keys()].every((name) => name === "view"))
  go(startOf(viewOf()), { replace: true });
else announce();
