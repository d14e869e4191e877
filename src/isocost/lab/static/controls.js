// The controls show the address, and what the last answer said about them.

import { settings, viewOf } from "./address.js";
import { filesOf, keyOf, labelOf } from "./files.js";
import { goalOf } from "./moves.js";

const GOALS_THAT_SHOW = {
  budget: ["budget", "target"],
  target_loss: ["budget", "target"],
  flops: ["flops"],
};

export const formOf = (view) =>
  [...document.forms].find((it) => it.dataset.view === view) ?? document.forms[0];
export const fieldsOf = (view = viewOf()) => [...formOf(view).querySelectorAll(".field")];
export const fieldNamed = (name) => fieldsOf().find((field) => field.dataset.name === name);
export const kindsOf = (field) => field.dataset.files.split(" ").filter(Boolean);
const inputsOf = (field) => [...field.querySelectorAll("[name]")];

export function valuesOf(field) {
  const given = inputsOf(field).filter((input) => input.type !== "checkbox" || input.checked);
  return given.map((input) =>
    field.dataset.files ? keyOf(input.value.trim()) : input.value.trim(),
  );
}

export function addInput(field) {
  const last = inputsOf(field).at(-1);
  const input = Object.assign(last.cloneNode(true), {
    id: "",
    value: "",
    ariaLabel: field.dataset.label,
  });
  last.after(input);
  return input;
}

// Options beyond the page's own: files, values from the address, and names from the answer.
function offer(list, values) {
  for (const option of list.querySelectorAll("[data-added]")) option.remove();
  for (const value of values) {
    if ([...list.options].some((option) => option.value === value)) continue;
    const option = new Option(labelOf(value), list.localName === "select" ? value : labelOf(value));
    list.appendChild(option).dataset.added = "";
  }
}

function offerChips(group, values) {
  for (const chip of group.querySelectorAll("[data-added]")) chip.remove();
  for (const value of values) {
    if ([...group.querySelectorAll("input")].some((input) => input.value === value)) continue;
    const chip = group.appendChild(group.firstElementChild.cloneNode(true));
    chip.dataset.added = "";
    chip.firstChild.value = value;
    chip.lastChild.textContent = labelOf(value);
  }
}

function showField(field, values, choices = []) {
  const offered = [...filesOf(kindsOf(field)).map((file) => file.key), ...choices];
  if (field.querySelector(".switch"))
    offerChips(field.querySelector(".switch"), [...offered, ...values]);
  if (inputsOf(field)[0].type === "checkbox") {
    for (const input of inputsOf(field)) input.checked = values.includes(input.value);
    return;
  }
  while (inputsOf(field).length < values.length) addInput(field);
  for (const [index, input] of inputsOf(field).entries()) {
    const value = values[index] ?? "";
    if (index && !value && input !== document.activeElement) input.remove();
    else if (input.list) offer(input.list, offered);
    else offer(input, [...offered, value]);
    input.value = input.localName === "select" ? value : labelOf(value);
  }
}

function showSlider(field, value, position) {
  const slider = field.querySelector("[data-stops]");
  const stop = slider?.dataset.stops.split(" ").indexOf(value || "-");
  if (stop >= 0 || position !== undefined) slider.value = stop >= 0 ? stop : position;
  slider?.setAttribute("aria-valuetext", value || inputsOf(field)[0].placeholder);
}

// `editing` is left as the user has it, which may be half typed.
export function showSettings({ editing, choices = {}, sliders = {} } = {}) {
  const query = settings();
  const [view, goal] = [viewOf(query), goalOf(query)];
  for (const part of document.querySelectorAll("form[data-view], #toolbar [data-view]"))
    part.hidden = part.dataset.view !== view;
  formOf(view).hidden = false;
  for (const tab of document.querySelectorAll("nav button"))
    tab.ariaCurrent = tab.dataset.opens === view ? "page" : null;
  for (const radio of document.getElementsByName("goal")) radio.checked = radio.value === goal;
  for (const field of fieldsOf(view)) {
    const { name } = field.dataset;
    const isIdle = view === "plan" && goal && GOALS_THAT_SHOW[name]?.includes(goal) === false;
    field.hidden = Boolean(isIdle && !query.has(name) && field !== editing);
    if (query.has(name) && !field.classList.contains("set"))
      field.closest("details")?.setAttribute("open", "");
    field.classList.toggle("set", query.has(name));
    if (field !== editing) showField(field, query.getAll(name), choices[name]);
    showSlider(field, query.get(name) ?? "", sliders[name]);
  }
}

export function reveal(field) {
  field.hidden = false;
  field.closest("details")?.setAttribute("open", "");
  return inputsOf(field)[0];
}

export function markFaults(names = []) {
  for (const field of document.querySelectorAll(".field")) {
    const isFaulty = names.includes(field.dataset.name) && !field.closest("form").hidden;
    for (const input of inputsOf(field)) input.ariaInvalid = isFaulty ? "true" : null;
    if (isFaulty) reveal(field);
  }
  const isBeside = getComputedStyle(document.body).display === "grid";
  const isTyping = document.activeElement.closest(".field");
  if (isBeside && !isTyping)
    document.querySelector("[aria-invalid]")?.scrollIntoView({ block: "nearest" });
}
