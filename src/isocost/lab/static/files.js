// The files that the lab holds, and their list.

import { ask } from "./server.js";

const list = document.querySelector("#files ul");
const bytes = new Intl.NumberFormat("en", {
  notation: "compact",
  style: "unit",
  unit: "byte",
  unitDisplay: "narrow",
});
let held = [];

// Tables that are read together have their keys joined by commas.
const named = (value) => value.split(",").map((key) => held.find((file) => file.key === key));

export const filesOf = (kinds) => held.filter((file) => kinds.includes(file.kind));
export const isRuns = (value) => named(value).every((file) => file?.kind === "runs");
export const keyOf = (label) => held.find((file) => file.label === label)?.key ?? label;
export const labelOf = (value) =>
  named(value).every(Boolean)
    ? named(value)
        .map((it) => it.label)
        .join(" + ")
    : value;

function entry({ key, kind, label, size, added }) {
  const item = document.querySelector("#files template").content.cloneNode(true);
  const time = new Date(1000 * added).toLocaleTimeString([], { timeStyle: "short" });
  item.querySelector("b").textContent = label;
  item.querySelector("span").textContent = `${kind}, ${bytes.format(size)}, added ${time}`;
  Object.assign(item.querySelector("button"), { value: key, ariaLabel: `Remove ${label}` });
  return item;
}

export async function listFiles() {
  const reply = await ask("/uploads");
  if (reply.error) return;
  held = reply;
  list.replaceChildren(...held.map(entry));
}

// Each reply is the file as it is held, or an error. A table is of `kind`, if that is given.
export async function addFiles(files, kind = "") {
  const replies = [];
  for (const file of files) {
    const reply = await ask(`/uploads?${new URLSearchParams({ name: file.name, kind })}`, {
      method: "POST",
      body: file,
    });
    replies.push(reply.error ? { error: `${file.name} was not added. ${reply.error}` } : reply);
  }
  await listFiles();
  return replies;
}

export async function removeFile(key) {
  await ask(`/uploads/${key}`, { method: "DELETE" });
  await listFiles();
}
