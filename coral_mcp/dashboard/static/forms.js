// Sends the forms that steer the run, one at a time.

import { api, Refusal } from "./connection.js";

// An action can put another button under the pointer, as Pause does with Resume. A second click must not press it.
const DOUBLE_CLICK_MS = 800;
const UNREACHABLE = "The server did not answer, so this may not have been done.";
const toast = document.getElementById("toast");

let sending = null;
let toastTimer;

// Disables the buttons while a form is being sent. Call it after each update too, which resets their attributes.
export function lockForms() {
  for (const form of document.querySelectorAll("form[data-action]")) {
    form.ariaBusy = form === sending ? "true" : null;
    for (const button of form.querySelectorAll("button")) button.disabled = sending !== null;
  }
}

function showToast(message, failed) {
  Object.assign(toast, { textContent: message, hidden: false, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), failed ? 15_000 : Math.max(5000, 80 * message.length));
}

// Calls `done` as soon as the action has succeeded.
export async function send(form, done) {
  if (sending || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  const body = new URLSearchParams(new FormData(form));
  const typed = [...form.querySelectorAll("textarea, [type=text]")].map((field) => [field, field.value]);
  const focused = document.activeElement;
  const pause = new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_MS));
  sending = form;
  lockForms();
  try {
    showToast(await (await api(`actions/${form.dataset.action}`, { method: "POST", body })).text(), false);
    // Clear the text that was sent, and keep anything typed since.
    for (const [field, sent] of typed) if (field.value.startsWith(sent)) field.setRangeText("", 0, sent.length);
    done();
  } catch (error) {
    showToast(error instanceof Refusal ? error.message : UNREACHABLE, true);
  }
  await pause;
  sending = null;
  lockForms();
  if (document.activeElement === document.body) focused.focus({ preventScroll: true });
}

// The system's double-click interval can be longer than DOUBLE_CLICK_MS.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.matches("form[data-action] button")) event.preventDefault();
});
