// The entry point. Shows the page that the URL names, and fetches it again whenever the server reports a change.

import { drawCharts } from "./charts.js";
import { startClocks, stopClocks, writeTimes } from "./clock.js";
import { api, events, offerToken, Refusal, Unauthorized } from "./connection.js";
import { lockForms, send } from "./forms.js";
import { morph } from "./morph.js";

// After an update, wait this many times as long as it took, so that an open page adds little load to the server.
const THROTTLE_FACTOR = 15;
const MAX_THROTTLE_MS = 30_000;
const RETRY_MS = 1000;
const ADVICE = "This page follows 'coral-mcp resume'. To browse a stopped run, use 'coral-mcp dashboard'.";
const ENDED = `The server has gone, and this is how the run ended. ${ADVICE}`;
const LOST = `The server has gone or cannot be reached, so this page may be out of date. ${ADVICE}`;
const UNAVAILABLE = `The server has gone, so this page cannot be shown. ${ADVICE}`;
const [view, problem] = ["view", "problem"].map((id) => document.getElementById(id));
const otherTabs = new BroadcastChannel("final pages");
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

let navigation = new AbortController();
// Numbers the requests, so that a late reply does not replace a newer page.
let latestRequest = 0;
let shown = { address: null, html: null };
// The pages that the server sent as it shut down, by address. Null while it is running, and if it was killed.
let finalPages = null;

function address() {
  const [, page, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [, "overview", ""];
  return query ? `${page}?${new URLSearchParams(query)}` : page;
}

const runState = () => view.querySelector("header")?.dataset.state;

function showProblem(message) {
  if (problem.textContent !== message) problem.textContent = message;
  Object.assign(problem, { hidden: false, className: message === ENDED ? "ended" : "" });
}

// On a phone a wide table's rows wrap, so each cell needs the name of its column.
function labelCells(root) {
  for (const table of root.querySelectorAll(".scroll > table:not(.map):has(th:nth-child(4))")) {
    const [head, ...rows] = table.rows;
    table.classList.add("wide");
    for (const row of rows) {
      for (const cell of row.cells) {
        if (cell.textContent.trim()) cell.dataset.label = head.cells[cell.cellIndex]?.textContent ?? "";
      }
    }
  }
}

async function show(html) {
  const fresh = Object.assign(document.createElement("template"), { innerHTML: html });
  writeTimes(fresh.content);
  labelCells(fresh.content);
  const before = view.querySelector("main")?.id;
  morph(view, fresh.content);
  if (view.querySelector("main").id !== before) scrollTo(0, 0);
  if (shown.address !== address()) view.querySelector("form[data-page]")?.reset();
  shown = { address: address(), html };
  lockForms();
  if (runState() === "stopped") stopClocks();
  else startClocks(view);
  document.title = `${view.querySelector(".name strong").textContent} · ${address().split("?")[0]}`;
  await drawCharts(view).catch((error) => showProblem(`The charts failed: ${error.message}`));
}

function removePage() {
  view.querySelector(":scope > :is(main, .empty)")?.remove();
  shown = { address: null, html: null };
}

// Returns false if the server did not answer.
async function refresh(signal) {
  const request = ++latestRequest;
  try {
    const html = await (await api(`pages/${address()}`, { signal })).text();
    if (request !== latestRequest) return true;
    problem.hidden = true;
    await show(html);
  } catch (error) {
    if (!(error instanceof Refusal)) return false;
    if (request !== latestRequest) return true;
    if (shown.address !== address()) removePage();
    showProblem(error.message);
  }
  return true;
}

// Returns a function that requests a refresh. An urgent call, for a change of the run's state, skips the wait.
function throttledRefresh(signal) {
  let pending = false;
  let busy = false;
  let first = true;
  let wake = () => {};
  return async (urgent) => {
    pending = true;
    if (urgent) wake();
    if (busy) return;
    busy = true;
    while (pending && !signal.aborted) {
      pending = false;
      const began = performance.now();
      const answered = await refresh(signal);
      const delay = first ? 0 : Math.min(THROTTLE_FACTOR * (performance.now() - began), MAX_THROTTLE_MS);
      first = false;
      pending ||= !answered;
      await new Promise((resolve) => setTimeout((wake = resolve), answered ? delay : RETRY_MS));
    }
    busy = false;
  };
}

// Show the final page if the server sent one. Otherwise mark the run and its working agents as disconnected.
function showOffline() {
  latestRequest++;
  const html = finalPages?.[address()];
  if (html && html !== shown.html) show(html);
  else if (!html && shown.address !== address()) removePage();
  stopClocks();
  showProblem(!shown.html ? UNAVAILABLE : html && runState() === "stopped" ? ENDED : LOST);
  if (runState() === "stopped") return;
  for (const badge of view.querySelectorAll(".name .badge, .badge:is(.working, .starting)")) {
    Object.assign(badge, { className: "badge disconnected", textContent: "disconnected" });
  }
  for (const form of view.querySelectorAll("header form")) form.remove();
}

// Handles the event stream until it ends. Returns true if the server declined a stream for this hidden tab.
async function followEvents(signal) {
  const connection = new AbortController();
  const update = throttledRefresh(AbortSignal.any([signal, connection.signal]));
  let state = null;
  try {
    for await (const [kind, data] of events(address(), signal)) {
      finalPages = kind === "final" ? JSON.parse(data) : null;
      if (kind === "final") otherTabs.postMessage(finalPages);
      if (kind === "declined") return true;
      if (kind !== "changed") continue;
      if (!document.hidden || data !== state) update(data !== state);
      state = data;
    }
    return false;
  } finally {
    connection.abort();
  }
}

async function navigate() {
  const token = location.hash.match(/^#token=([\w-]*)/)?.[1];
  if (token) offerToken(token);
  if (token !== undefined) history.replaceState(null, "", "#/overview");
  navigation.abort();
  const { signal } = (navigation = new AbortController());
  if (finalPages) showOffline();
  while (!signal.aborted) {
    const outcome = await followEvents(signal).catch((error) => error);
    if (signal.aborted) return;
    // If another run has taken the port, the final page of this one stays.
    if (outcome instanceof Unauthorized && finalPages) return;
    if (outcome instanceof Refusal && !finalPages) {
      view.replaceChildren();
      return showProblem(outcome.message);
    }
    if (outcome !== true) showOffline();
    await sleep(RETRY_MS);
  }
}

function submit(event) {
  event.preventDefault();
  const form = event.target;
  if (form.dataset.page) location.hash = `#/${form.dataset.page}?${new URLSearchParams(new FormData(form))}`;
  else send(form, () => refresh(navigation.signal));
}

otherTabs.onmessage = ({ data }) => {
  finalPages = data;
  showOffline();
};
addEventListener("hashchange", navigate);
addEventListener("submit", submit);
addEventListener("change", (event) => event.target.matches("[data-option]") && drawCharts(view));
document.addEventListener("visibilitychange", navigate);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(view));
navigate();
