const job = document.getElementById("job");
const kinds = [...document.querySelectorAll("#filters input")];

function filter() {
  const off = new Set(kinds.filter((box) => !box.checked).map((box) => box.value));
  for (const element of document.querySelectorAll("[data-job]")) {
    element.hidden = job.value !== "" && element.dataset.job !== job.value;
  }
  for (const element of document.querySelectorAll("[data-kind]")) {
    element.hidden = off.has(element.dataset.kind);
  }
  for (const stretch of document.querySelectorAll(".stretch")) {
    stretch.hidden = !stretch.querySelector(".row:not([hidden])");
  }
}

document.getElementById("filters").addEventListener("change", filter);
// A browser restores the controls when it goes back to the page.
addEventListener("pageshow", filter);
