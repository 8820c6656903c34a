// Fetches the page again for as long as it asks for that, and swaps its parts of the class `live`.

/** What the keyboard can reach. */
const STOPS = "a[href], button, summary, [tabindex]";

/**
 * Tells a stop from others across swaps: its place does not, since rows come and go, and Retry takes that of Cancel.
 * @param {Element} stop
 */
function identity(stop) {
  return stop.getAttribute("href") ?? stop.getAttribute("aria-label") ?? stop.textContent;
}

/**
 * @param {Element} part
 * @param {Element} stop
 */
function alike(part, stop) {
  return [...part.querySelectorAll(STOPS)].filter((other) => identity(other) === identity(stop));
}

/**
 * Keeps the focus, what is unfolded, and how far tables are scrolled.
 * @param {Element} old
 * @param {Element} fresh
 */
function swap(old, fresh) {
  const focus = document.activeElement;
  const stop = focus && alike(fresh, focus)[alike(old, focus).indexOf(focus)];
  const scrolled = [...old.querySelectorAll(".scroll")].map((area) => area.scrollLeft);
  const unfolded = [...old.querySelectorAll("details")].map((details) => details.open);
  old.replaceWith(fresh);
  for (const [place, area] of [...fresh.querySelectorAll(".scroll")].entries()) {
    area.scrollLeft = scrolled[place] ?? 0;
  }
  for (const [place, details] of [...fresh.querySelectorAll("details")].entries()) {
    details.open = unfolded[place] ?? false;
  }
  if (stop instanceof HTMLElement || stop instanceof SVGElement) {
    stop.focus({ preventScroll: true });
  }
}

/**
 * @param {Document} page
 * @returns {number} The seconds until it wants to be fetched again, or 0.
 */
function pause(page) {
  return Number(page.querySelector("main")?.dataset.refresh ?? 0);
}

/** @returns {Promise<Document | null>} The page as it is now, if the coordinator answers. */
async function fetchAgain() {
  try {
    const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
    if (response.redirected || response.status === 404) {
      location.reload();
    }
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

let isPressed = false;
// A context menu takes the release of the button that opened it.
for (const kind of ["pointerdown", "pointerup", "pointercancel", "contextmenu"]) {
  addEventListener(kind, () => {
    isPressed = kind === "pointerdown";
  });
}

for (let seconds = pause(document); seconds > 0; ) {
  await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  if (document.hidden) {
    continue;
  }
  const page = await fetchAgain();
  document.getElementById("stale")?.toggleAttribute("hidden", page !== null);
  // A swap would lose a click or a selection.
  if (page === null || isPressed || getSelection()?.type === "Range") {
    continue;
  }
  for (const old of document.querySelectorAll(".live")) {
    const fresh = page.getElementById(old.id);
    if (fresh && !fresh.isEqualNode(old)) {
      swap(old, fresh);
    }
  }
  document.title = page.title;
  seconds = pause(page);
}
