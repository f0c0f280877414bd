// Shows the page that the address names, and asks for it again when the server says that the run has changed.

import { drawCharts } from "./charts.js";
import { morph } from "./morph.js";

// After an update, rest this many times as long as it took, so that watching takes little from the run.
const REST = 15;
const MAX_REST_MS = 30_000;
const GONE = "The server has gone, so this page is out of date. For a stopped run, use 'coral-mcp dashboard'.";
const [view, problem, toast] = ["view", "problem", "toast"].map((id) => document.getElementById(id));
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

let visit = new AbortController();
let requests = 0;
let toastTimer;

function route() {
  const [, page, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [, "overview", ""];
  return { page, query: new URLSearchParams(query) };
}

class Refusal extends Error {}

// Unlike a cookie, local storage belongs to one port, and the browser sends it nowhere by itself.
async function api(path, options = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token") ?? "none"}` };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (!response.ok) throw new Refusal(await response.text());
  return response;
}

function complain(error) {
  if (error.name === "AbortError") return;
  problem.textContent = error instanceof Refusal ? error.message : GONE;
  problem.hidden = false;
}

async function refresh(signal) {
  const { page, query } = route();
  const turn = ++requests;
  const fresh = document.createElement("template");
  fresh.innerHTML = await (await api(`pages/${page}?${query}`, { signal })).text();
  if (turn !== requests) return;
  const before = view.querySelector("main")?.id;
  morph(view, fresh.content);
  if (view.querySelector("main").id !== before) scrollTo(0, 0);
  problem.hidden = true;
  document.title = `${view.querySelector(".name strong").textContent} · ${page}`;
  await drawCharts(view).catch((error) => complain(new Refusal(`The charts failed: ${error.message}`)));
}

// Server-sent events are read through fetch, since EventSource cannot send a token. The first comes at once.
async function follow(signal) {
  const { page, query } = route();
  const agent = new URLSearchParams(page === "agent" ? { agent: query.get("name") } : {});
  const events = (await api(`changes?${agent}`, { signal })).body.getReader();
  let first = true;
  while (!(await events.read()).done) {
    const began = performance.now();
    await refresh(signal).catch((error) => {
      if (first && error instanceof Refusal) view.querySelector("main")?.remove();
      complain(error);
    });
    if (!first) await sleep(Math.min(REST * (performance.now() - began), MAX_REST_MS));
    first = false;
  }
  throw new Error("The stream has ended.");
}

async function open() {
  const token = location.hash.match(/^#token=([\w-]+)/)?.[1];
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", "#/overview");
  }
  visit.abort();
  const { signal } = (visit = new AbortController());
  // A hidden tab lets go of its stream: a browser has only six connections to a server.
  for (let wait = 1000; !signal.aborted && !document.hidden; wait = Math.min(wait * 2, MAX_REST_MS)) {
    const error = await follow(signal).catch((error) => error);
    if (signal.aborted) return;
    complain(error);
    if (error instanceof Refusal) return view.replaceChildren();
    await sleep(wait);
  }
}

function tell(words, failed) {
  Object.assign(toast, { textContent: words, hidden: false, className: failed ? "failed" : "" });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (toast.hidden = true), failed ? 15_000 : 5000);
}

async function submit(event) {
  event.preventDefault();
  const form = event.target;
  const body = new URLSearchParams(new FormData(form));
  if (form.dataset.page) return void (location.hash = `#/${form.dataset.page}?${body}`);
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  try {
    tell(await (await api(`actions/${form.dataset.action}`, { method: "POST", body })).text(), false);
    for (const field of form.querySelectorAll("textarea, [type=text]")) field.value = "";
    open();
  } catch (error) {
    tell(error instanceof Refusal ? error.message : GONE, true);
  }
  form.ariaBusy = null;
}

addEventListener("hashchange", open);
addEventListener("submit", submit);
addEventListener("change", (event) => event.target.matches("[data-option]") && drawCharts(view));
document.addEventListener("visibilitychange", open);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawCharts(view));
open();
