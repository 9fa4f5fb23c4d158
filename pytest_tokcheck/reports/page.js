const form = document.getElementById("filters");
const sections = [...document.querySelectorAll("section")];

function applyFilters() {
  const kinds = [...form.querySelectorAll(":checked")].map((box) => box.value);
  const words = form.querySelector("[type=search]").value.toLowerCase().split(/\s+/);
  for (const section of sections) {
    const text = section.textContent.toLowerCase();
    const wanted = section.dataset.kinds.split(" ").some((kind) => kinds.includes(kind));
    // A click in the grid shows its check, whatever the filters say.
    section.hidden = `#${section.id}` !== location.hash && !(wanted && words.every((word) => text.includes(word)));
  }
  form.querySelector("output").value = `${sections.filter((section) => !section.hidden).length} of ${sections.length} shown`;
}

form.addEventListener("input", applyFilters);
form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("hashchange", () => {
  applyFilters();
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
});
applyFilters();
