"use strict";
// Every page works without this. It adds refreshing, readouts to charts, and conveniences to forms.
{
  const EVERY_MS = 5000;
  const live = document.getElementById("eb-live");

  // Charts

  const REACH_PX = { touch: 14, pen: 8, mouse: 3 };
  let pointed = null; // { chart: its number on the page, x: from 0 to 1000, reach: in those units }

  const plots = () => [...document.querySelectorAll(".eb-plot svg")];
  const middle = (hint) => hint.x.baseVal.value + hint.width.baseVal.value / 2;

  // A peak can be a pixel wide, so the highest point within reach is the one that is meant.
  function showReadout() {
    plots().forEach((plot, number) => {
      const hints = [...plot.querySelectorAll(".eb-hint")];
      const distance = (hint) => Math.abs(middle(hint) - pointed.x);
      const isNear = (hint) => distance(hint) <= pointed.reach + hint.width.baseVal.value / 2;
      const near = pointed?.chart === number ? hints.filter(isNear) : [];
      const [chosen] = near.sort((a, b) => b.dataset.value - a.dataset.value || distance(a) - distance(b));
      const readout = plot.closest(".eb-chart").querySelector(".eb-readout");
      for (const hint of hints) hint.classList.toggle("eb-pointed", hint === chosen);
      readout.classList.toggle("eb-pointed", Boolean(chosen));
      readout.textContent = chosen?.textContent ?? readout.dataset.highest;
    });
  }

  function point(event) {
    const plot = event.target.closest?.(".eb-plot svg");
    if (!plot && !pointed) return;
    pointed = null;
    if (plot) {
      const { left, width } = plot.getBoundingClientRect();
      const scale = 1000 / width;
      const reach = (REACH_PX[event.pointerType] ?? REACH_PX.mouse) * scale;
      pointed = { chart: plots().indexOf(plot), x: (event.clientX - left) * scale, reach };
    }
    showReadout();
  }

  function step(event) {
    const chart = plots().indexOf(event.target);
    const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (chart < 0 || !direction) return;
    const hints = [...event.target.querySelectorAll(".eb-hint")];
    const at = hints.findIndex((hint) => hint.classList.contains("eb-pointed"));
    const next = at < 0 ? hints.at(-1) : (hints[at + direction] ?? hints[at]);
    pointed = { chart, x: middle(next), reach: 0 };
    event.preventDefault();
    showReadout();
  }

  addEventListener("pointermove", point);
  addEventListener("pointerdown", point);
  addEventListener("keydown", step);

  // Forms

  function updateSelection(event) {
    for (const all of document.querySelectorAll("[data-selects-all]")) {
      const boxes = [...all.form.querySelectorAll("input[name=id]")];
      if (event?.target === all) for (const box of boxes) box.checked = all.checked;
      for (const button of all.form.querySelectorAll("[data-needs-selection]")) {
        button.disabled = !boxes.some((box) => box.checked);
      }
    }
  }

  addEventListener("change", updateSelection);
  addEventListener("pageshow", updateSelection);

  document.getElementById("eb-seek")?.addEventListener("input", ({ target }) => {
    const radio = target.form.querySelector(`[name=to][value=${target.name}]`);
    if (radio) radio.checked = true;
    document.getElementById("eb-preview")?.remove();
    document.getElementById("eb-withdrawn")?.removeAttribute("hidden");
  });

  // A preview is of the form as it was.
  addEventListener("input", ({ target }) => {
    const preview = target.form?.dataset.withdraws;
    if (preview) document.getElementById(preview)?.remove();
  });

  // Refreshing

  const notice = document.getElementById("eb-stale");
  let freshAt = new Date();
  let hasFailed = false;
  let isFetching = false;

  // Replacing the page would undo what the reader is in the middle of.
  function whyInUse() {
    const selection = getSelection();
    if (!selection.isCollapsed && selection.getRangeAt(0).intersectsNode(live)) return "text is selected";
    if (live.querySelector("[type=checkbox]:checked")) return "a row is selected";
    if (live.querySelector("details[open]")) return "a row is open";
    if (live.querySelector(":is(input:not([type=checkbox]), select, textarea):focus")) return "a field is in use";
    return null;
  }

  function updateNotice() {
    const [reason, age, since] = [whyInUse(), new Date() - freshAt, freshAt.toLocaleTimeString()];
    let text = "";
    if (hasFailed) {
      text = `This page has not been able to refresh since ${since}. The site may be down, or you may have to log in again.`;
    } else if (reason && age >= EVERY_MS) {
      text = `This page has stopped refreshing while ${reason}. Its figures are from ${since}.`;
    } else if (age >= 3 * EVERY_MS) {
      text = `This page is waiting for new figures. These are from ${since}.`;
    }
    // A screen reader repeats the notice whenever it is set.
    if (notice.textContent !== text) notice.textContent = text;
    notice.className = `eb-note ${hasFailed ? "eb-bad" : "eb-warn"}`;
    notice.hidden = !text;
  }

  function show(html) {
    const focused = live.contains(document.activeElement) ? document.activeElement : null;
    const chart = plots().indexOf(focused);
    live.innerHTML = html;
    const link = [...live.querySelectorAll("a")].find((a) => a.href === focused?.href);
    (link ?? plots()[chart])?.focus({ preventScroll: true });
    showReadout();
    updateSelection();
  }

  async function refresh() {
    try {
      const response = await fetch(location.href, {
        headers: { "X-Eventbus-Refresh": "1" },
        redirect: "error",
        signal: AbortSignal.timeout(4 * EVERY_MS),
      });
      if (!response.ok) throw new Error(response.statusText);
      const html = await response.text();
      hasFailed = false;
      if (whyInUse()) return;
      show(html);
      freshAt = new Date();
    } catch {
      hasFailed = true;
    }
  }

  let triedAt = new Date();

  async function tick() {
    updateNotice();
    if (isFetching || document.hidden || whyInUse() || new Date() - triedAt < EVERY_MS) return;
    isFetching = true;
    await refresh();
    [isFetching, triedAt] = [false, new Date()];
    updateNotice();
  }

  if (live.querySelector("[data-refreshes]")) {
    setInterval(tick, 500);
    document.addEventListener("visibilitychange", tick);
  }
}
