"""The pages' style sheet."""

STYLE = """
:root { color-scheme: light; --ink: #22292f; --soft: #5b6670; --line: #e2e6ea; --wash: #f4f6f8;
  --blue: #1f6fb2; --orange: #e08a1e; --red: #b3261e; }
* { box-sizing: border-box; }
body { margin: 0 auto; max-width: 1200px; padding: 24px 16px 64px; color: var(--ink);
  background: #fff; font: 15px/1.45 system-ui, -apple-system, "Segoe UI", Roboto, sans-serif;
  print-color-adjust: exact; }
h1 { margin: 0; font-size: 28px; line-height: 1.2; }
h2 { margin: 40px 0 8px; padding-top: 16px; border-top: 1px solid var(--line); font-size: 20px; }
h3 { margin: 24px 0 6px; font-size: 15px; }
p { margin: 6px 0; max-width: 52em; }
h1, p, li, dd, dt, summary, figcaption { overflow-wrap: anywhere; }
small, .soft { color: var(--soft); font-weight: normal; }
.wrong { color: var(--red); }
.warning { margin: 16px 0; padding: 8px 14px; border-left: 4px solid var(--orange);
  background: #fdf4e6; }
.warning ul { margin: 4px 0; padding-left: 20px; max-height: 14em; overflow: auto; }

.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(150px, 1fr)); gap: 10px;
  margin: 18px 0 12px; }
.cards div { padding: 12px 14px; border-radius: 8px; background: var(--wash); }
.cards dt, .cards small { display: block; color: var(--soft); font-size: 13px; font-weight: 400; }
.cards dd { margin: 0; font-size: 26px; font-weight: 650; line-height: 1.3; }

figure { margin: 0; }
img { display: block; width: 100%; }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr));
  gap: 0 32px; }
.wide img { max-width: 1000px; }
.scroll { overflow-x: auto; }
.long { max-height: 760px; overflow: auto; }

table { width: 100%; border-collapse: collapse; font-size: 14px;
  font-variant-numeric: tabular-nums; }
th, td { padding: 4px 8px; border-bottom: 1px solid var(--line); text-align: right;
  white-space: nowrap; }
thead th { position: sticky; top: 0; background: #fff; color: var(--soft); font-size: 13px;
  font-weight: 600; vertical-align: bottom; white-space: normal; }
tbody th { position: sticky; left: 0; background: #fff; font-weight: 500; }
tbody th > span { display: block; width: max-content; max-width: min(24em, 38vw);
  white-space: normal; overflow-wrap: anywhere; }
tbody th, thead th:first-child, .text, .setting, .seeds { text-align: left; }
.results th, .results td { padding: 4px 6px; font-size: 13px; }
.results td.wrong { min-width: 6em; white-space: normal; }
.drawn { width: 28%; min-width: 72px; text-align: left; }
.bar { display: flex; height: 12px; background: var(--wash); }
.bar i, .key { background: var(--blue); }
.bar i + i, .key.down { background: var(--orange); }
th:has(.key) { white-space: nowrap; }
.key { display: inline-block; width: 9px; height: 9px; margin-right: 4px; }
.drawn svg { display: block; width: 100%; height: 22px; fill: var(--blue); }
.drawn path + path { fill: #b9c1c9; }
.classes td { text-align: center; }
.classes thead th + th span { display: inline-block; max-height: 15em; text-align: left;
  writing-mode: vertical-rl; overflow-wrap: anywhere; }
.classes thead th + th { text-align: center; }

.samples { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr));
  gap: 18px 28px; margin-top: 14px; }
.sample { display: grid; grid-template-columns: repeat(3, minmax(0, 1fr)); gap: 4px; }
.sample img { border-radius: 4px; }
.sample figcaption { margin-top: 3px; font-size: 12px; line-height: 1.3; }
.sample figcaption > * { display: block; font-size: 12px; }
.settings { columns: 400px; column-gap: 32px; margin: 0; font-size: 14px; }
.settings div { display: grid; grid-template-columns: 10em 1fr; gap: 8px; padding: 3px 0;
  border-bottom: 1px solid var(--line); break-inside: avoid; }
.settings dt { color: var(--soft); }
.settings dd { margin: 0; }
details { border-bottom: 1px solid var(--line); }
details[open] { padding-bottom: 24px; }
summary { padding: 7px 0; cursor: pointer; font-weight: 600; }

@media (min-width: 561px) { .results tbody small { display: none; } }
@media (max-width: 560px) {
  h1 { font-size: 22px; }
  thead th { font-size: 11px; }
  th, td, .results th, .results td { padding: 4px 3px; font-size: 12px; }
  .drawn { min-width: 48px; }
  .spare, .setting { display: none; }
}
"""
