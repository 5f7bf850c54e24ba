"use strict";
// Every page works without this. It adds refreshing, and conveniences to two forms.
{
  const EVERY_MS = 5000;
  const live = document.getElementById("eb-live");
  const stale = document.getElementById("eb-stale");
  let freshAt = new Date();

  // Replacing the page would drop text that is being copied.
  const isInUse = () => !getSelection().isCollapsed && live.contains(getSelection().anchorNode);

  function show(html) {
    const focused = live.contains(document.activeElement) && document.activeElement.href;
    live.innerHTML = html;
    [...live.querySelectorAll("a")].find((a) => a.href === focused)?.focus({ preventScroll: true });
  }

  async function refresh() {
    if (!document.hidden && !isInUse()) {
      try {
        const response = await fetch(location.href, {
          headers: { "X-Eventbus-Refresh": "1" },
          redirect: "error",
          signal: AbortSignal.timeout(4 * EVERY_MS),
        });
        if (!response.ok) throw new Error(response.statusText);
        show(await response.text());
        freshAt = new Date();
        stale.hidden = true;
      } catch {
        stale.textContent =
          `This page has not been able to refresh since ${freshAt.toLocaleTimeString()}. ` +
          "The site may be down, or you may have to log in again.";
        stale.hidden = false;
      }
    }
    setTimeout(refresh, EVERY_MS);
  }

  if (live.querySelector("[data-refreshes]")) setTimeout(refresh, EVERY_MS);

  const all = document.querySelector("[data-selects-all]");
  if (all) {
    const boxes = [...all.form.querySelectorAll("input[name=id]")];
    const update = (event) => {
      if (event?.target === all) for (const box of boxes) box.checked = all.checked;
      for (const button of all.form.querySelectorAll("[data-needs-selection]")) {
        button.disabled = !boxes.some((box) => box.checked);
      }
    };
    all.form.addEventListener("change", update);
    addEventListener("pageshow", update);
  }

  for (const radio of document.querySelectorAll(".eb-form input[name=to]")) {
    radio.form.elements[radio.value]?.addEventListener("input", () => (radio.checked = true));
  }
}
