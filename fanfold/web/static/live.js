// Keeps a page current by patching it in place, so that focus, open nodes and scroll all stay.
//   main[data-live]    is fetched again and again, from that address or else from the page's own
//   [data-src]         gets its children from that address, unless it is in a closed <details>
//   [data-keep]        is left alone, since the user may be typing in it
"use strict";

const SHORTEST_PAUSE_MS = 2000;
const LONGEST_PAUSE_MS = 30000;
// Resting 50 times as long as a refresh took keeps the server busy for 2% of the time.
const REST_FACTOR = 50;

const main = document.querySelector("main");
const notice = document.getElementById("notice");
const typedIn = new Set();
let timer = null;
let refreshing = false;

function patch(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-keep")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (!old.hasAttribute("data-src")) patchChildren(old, fresh);
}

function patchChildren(parent, fresh) {
  const wanted = [...fresh.childNodes];
  const ids = new Set(wanted.map((node) => node.id));
  const byId = new Map();
  const unnamed = [];
  for (const node of [...parent.childNodes]) {
    if (!node.id) unnamed.push(node);
    else if (ids.has(node.id)) byId.set(node.id, node);
    else node.remove();
  }
  const placed = wanted.map((node) => {
    const at = node.id ? -1 : unnamed.findIndex((old) => old.nodeName === node.nodeName);
    const old = at < 0 ? byId.get(node.id) : unnamed.splice(at, 1)[0];
    if (old?.nodeName !== node.nodeName) {
      old?.remove();
      return node;
    }
    patch(old, node);
    return old;
  });
  unnamed.forEach((node) => node.remove());
  // Moving a node would take the focus from it, so the one that has it stays where it is.
  let next = null;
  for (const node of placed.reverse()) {
    const stays = node.parentNode === parent && node.nextSibling === next;
    if (!stays && !node.contains(document.activeElement)) parent.insertBefore(node, next);
    next = node;
  }
}

async function fetchPage(address) {
  const response = await fetch(address, {
    headers: { Accept: "text/html" },
    signal: AbortSignal.timeout(LONGEST_PAUSE_MS),
  });
  if (response.redirected) location.reload(); // the session has ended
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok) throw new Error(page.querySelector("#reason")?.textContent ?? response.status);
  return page;
}

async function fill(part) {
  if (part.isConnected && !part.closest("details:not([open])")) {
    patchChildren(part, (await fetchPage(part.dataset.src)).body);
  }
}

function fillAll(parts) {
  for (const part of parts) fill(part).catch(report);
}

function report(error) {
  const reason = error instanceof TypeError ? "The dashboard does not answer." : error?.message;
  notice.textContent = error ? `This page is not up to date. ${reason}` : "";
}

async function refresh() {
  clearTimeout(timer);
  if (document.hidden || refreshing || !main.hasAttribute("data-live")) return;
  refreshing = true;
  const began = performance.now();
  let pause = SHORTEST_PAUSE_MS;
  try {
    const page = await fetchPage(main.dataset.live || location.href);
    patch(main, page.querySelector("main"));
    document.title = page.title;
    for (const part of main.querySelectorAll("[data-src]")) await fill(part);
    pause = Math.max(pause, (performance.now() - began) * REST_FACTOR);
    report(null);
  } catch (error) {
    report(error);
  }
  refreshing = false;
  timer = setTimeout(refresh, Math.min(pause, LONGEST_PAUSE_MS));
}

document.addEventListener("visibilitychange", refresh);
document.addEventListener(
  "toggle",
  ({ target }) => fillAll(target.querySelectorAll(":scope > [data-src]")),
  true,
);
// A dialog opens with the values in force, and follows them until the user types.
document.addEventListener(
  "beforetoggle",
  ({ target, newState }) => {
    if (newState !== "open" || !target.matches("form[popover]")) return;
    target.reset();
    typedIn.clear();
    refresh();
  },
  true,
);
document.addEventListener("input", ({ target }) => typedIn.add(target));
// The server skips a field that equals its "was.", but what was typed is meant even if it does.
document.addEventListener(
  "formdata",
  ({ formData }) => {
    for (const { name } of typedIn) {
      if (formData.has(`was.${name}`)) formData.set(`was.${name}`, "typed");
    }
  },
  true,
);
// A double click must not trigger two runs. Coming back to the page makes its forms usable again.
document.addEventListener("submit", (event) => {
  if (event.target.ariaBusy) event.preventDefault();
  event.target.ariaBusy = "true";
});
addEventListener("pageshow", () => {
  for (const form of document.forms) form.ariaBusy = null;
});

fillAll(main.querySelectorAll("[data-src]"));
timer = setTimeout(refresh, SHORTEST_PAUSE_MS);
