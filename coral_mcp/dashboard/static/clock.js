// Shows times in the browser's time zone, and keeps durations ticking between updates.

const TIME = new Intl.DateTimeFormat("en-GB", { day: "2-digit", month: "short", hour: "2-digit", minute: "2-digit", second: "2-digit" });

export function writeTimes(root) {
  for (const element of root.querySelectorAll("time")) element.textContent = TIME.format(1000 * element.dataset.at);
}

// The same format as `text.duration` in Python, in whole seconds.
function duration(seconds) {
  const [hours, rest] = [Math.floor(seconds / 3600), seconds % 3600];
  const parts = [[hours, "h"], [Math.floor(rest / 60), "m"], [hours ? 0 : rest % 60, "s"]];
  return parts.filter(([count]) => count).map((part) => part.join("")).join("") || "0s";
}

let timer;

export function stopClocks() {
  clearInterval(timer);
}

// Call this after each update. It moves each `data-seconds` up or down, as its `data-rate` says.
export function startClocks(root) {
  const began = Date.now();
  const tick = () => {
    for (const element of root.querySelectorAll("[data-seconds]")) {
      const seconds = Number(element.dataset.seconds) + (element.dataset.rate * (Date.now() - began)) / 1000;
      element.textContent = duration(Math.max(Math.round(seconds), 0));
    }
  };
  stopClocks();
  timer = setInterval(tick, 1000);
  tick();
}
