// The address is the page's only state. Controls, answers and downloads all follow it.

const listeners = [];

export const settings = () => new URLSearchParams(location.search);
export const viewOf = (query = settings()) => query.get("view") || "plan";

// `listener` is given the control that made the change, if one did.
export function onChange(listener) {
  listeners.push(listener);
}

export function announce(cause) {
  for (const listener of listeners) listener(cause);
}

// With `replace`, the change takes no step of its own in the history.
export function go(query, { replace = false, cause } = {}) {
  const isNew = String(query) !== String(settings());
  if (isNew) history[replace ? "replaceState" : "pushState"](null, "", `?${query}`);
  announce(cause);
}

export function setAll(query, name, values) {
  const [first, ...others] = values.filter(Boolean);
  if (first === undefined) return query.delete(name);
  query.set(name, first);
  for (const value of others) query.append(name, value);
}

addEventListener("popstate", () => announce());
