// From one address to the next: another view, another goal, or one setting changed.
// Settings that stop applying are put on a shelf, and come back with what they belong to.

import { setAll, viewOf } from "./address.js";

const config = JSON.parse(document.getElementById("config").textContent);
const GOAL_SETTINGS = ["budget", "flops", "target_loss", "as_good_as", "tokens", "soonest"];
const LIMITS = ["deadline", "gpus", "exact_gpus"];

const only = (query, names) =>
  new URLSearchParams([...query].filter(([name]) => names.includes(name)));

function shelve(query, names, shelf) {
  sessionStorage.setItem(shelf, only(query, names));
  for (const name of names) query.delete(name);
}

function unshelve(query, names, shelf, otherwise = "") {
  const kept = new URLSearchParams(sessionStorage.getItem(shelf) ?? otherwise);
  for (const name of names) if (kept.has(name)) setAll(query, name, kept.getAll(name));
}

export const takes = (view, name) =>
  Boolean(document.querySelector(`form[data-view="${view}"] [name="${name}"]`));
export const startOf = (view) =>
  new URLSearchParams({ ...(view !== "plan" && { view }), ...config.views[view]?.start });

export function withSetting(query, name, values) {
  const [before, after] = [query.getAll(name).join(), values.filter(Boolean).join()];
  const dependents = config.dependents[name]?.filter((it) => takes(viewOf(query), it));
  setAll(query, name, values);
  if (before === after || !dependents) return query;
  // One file has the same settings under any name, but each control's blank is its own.
  const shelf = (value) => `with ${value || `no ${name} in ${viewOf(query)}`}`;
  shelve(query, dependents, shelf(before));
  unshelve(query, dependents, shelf(after));
  if (name === "curves" && query.get("speeds") === "example:speeds") query.delete("speeds");
  if (name === "curves" && after === "example:shapes" && viewOf(query) === "compare")
    query.set("speeds", "example:speeds");
  return query;
}

// The user's own runs go with them between Fit and Plan. An example goes only `withLaw`.
export function inView(query, view, { withLaw = false, isRuns }) {
  const from = viewOf(query);
  if (from === view) return query;
  if (from in config.views) sessionStorage.setItem(`view ${from}`, query);
  const next = new URLSearchParams(sessionStorage.getItem(`view ${view}`) ?? startOf(view));
  const runs = query.get(config.views[from]?.runs) ?? "";
  if (String([from, view].sort()) === "fit,plan" && (withLaw || isRuns(runs))) {
    withSetting(next, config.views[view].runs, [runs]);
    for (const name of config.fitSettings) setAll(next, name, query.getAll(name));
  }
  return next;
}

export function goalOf(query) {
  if (query.has("flops")) return "flops";
  if (query.has("target_loss") || query.has("as_good_as")) return "target";
  if (query.has("budget")) return "budget";
  return !query.has("tokens") &&
    query.has("deadline") &&
    (query.has("gpus") || query.has("exact_gpus"))
    ? "owned"
    : "";
}

// Each goal remembers its own amounts and limits. A plan in FLOPs puts the hardware aside.
export function withGoal(query, goal) {
  const from = goalOf(query);
  const own = [...GOAL_SETTINGS, ...LIMITS];
  const hardware = config.needGpus.filter((name) => !own.includes(name));
  const limits = from === "owned" || goal === "flops" ? [] : only(query, LIMITS);
  const first = new URLSearchParams({ ...config.goals[goal].start, ...Object.fromEntries(limits) });
  if (first.has("exact_gpus")) first.delete("gpus");
  shelve(query, own, `goal ${from}`);
  if (goal === "flops") shelve(query, hardware, "hardware");
  else if (from === "flops" && !only(query, hardware).size) unshelve(query, hardware, "hardware");
  unshelve(query, own, `goal ${goal}`, first);
  return query;
}

// `role` is what the column under `header` holds, or blank to leave that to the reader.
export function withColumn(query, header, role) {
  const others = query
    .getAll("column")
    .filter((it) => it.replace(/^.*?=/, "") !== header && !it.startsWith(`${role}=`));
  if (query.get("loss_column") === header) query.delete("loss_column");
  if (role === "loss") query.set("loss_column", header);
  setAll(query, "column", role && role !== "loss" ? [...others, `${role}=${header}`] : others);
  return query;
}
