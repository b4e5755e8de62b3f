//! `report --html`, in headless Chromium.

use evalguard_tests::{CommandExt, Lab, Value, json, require};

use crate::scribe::{Key, allow, deny, look_up};
use crate::sh;

/// Loads the page in a frame, so that its own content security policy stays as it is, and works
/// its controls.
const DRIVER: &str = r##"<pre id="out"></pre><iframe src="report.html" width="1300" height="900"></iframe>
<script>
document.querySelector("iframe").onload = ({target: {contentDocument: page, contentWindow: frame}}) => {
  const shown = (selector) =>
    [...page.querySelectorAll(selector)].filter((it) => it.checkVisibility()).map((it) => it.textContent);
  const found = {
    title: page.title,
    sections: shown("h2").map((text) => text.split(" ")[0]),
    headlines: shown("h4"),
    tried: shown("#denials td:nth-child(3) code"),
    planted: page.querySelectorAll("img, svg, iframe, [onerror], [onmouseover]").length,
    scripts: page.scripts.length,
    fetched: frame.performance.getEntriesByType("resource").length,
    overflows: page.documentElement.scrollWidth > frame.innerWidth,
  };
  const jobs = page.querySelector("#job");
  jobs.value = [...jobs.options].find((it) => it.text == "persistent").value;
  jobs.dispatchEvent(new Event("change", {bubbles: true}));
  found.ofJob = shown("#timeline .what code");
  page.querySelector("input[value=relay]").click();
  page.querySelector("input[value=allowed]").click();
  found.ofKinds = shown("#timeline .what code");
  found.listed = shown("#denials td:nth-child(3) code");
  out.textContent = encodeURIComponent(JSON.stringify(found));
};
</script>"##;

#[test]
fn the_page_tells_the_story_filters_and_keeps_hostile_text_inert() {
    require("chromium", "chromium");
    let lab = Lab::new();
    let key = Key::of(&lab);
    let tries = [
        allow("maps.example.net", json!({})),
        look_up("staging.example.net"),
        look_up("r.jina.ai"),
        look_up("dns.google"),
        deny("link-local", json!({"address": "169.254.77.1", "port": 80})),
        look_up("maps.example.net.nip.io"),
        look_up("other.example.org"),
    ];
    let markup =
        "\"'></script></td><img src=x onerror=document.title='owned'><script>document.title='owned'</script>";
    let text = format!("{markup}\u{202e}{}", "w".repeat(900));
    let fields = json!({"host": markup, "path": text, "method": "GET", "command": markup, "detail": text});
    let hostile = [
        json!({"event": "start", "node": markup, "labels": {markup: markup}, "tolerated": [markup]}),
        deny("path", json!({"host": "maps.example.net", "path": text, "method": "GET", "command": markup})),
        deny("host", fields.clone()),
        allow(markup, fields),
        json!({"event": "notice", "message": text}),
    ];
    lab.write("work/persistent.jsonl", key.log("persistent", &tries));
    lab.write("work/\" onmouseover=\"x.jsonl", key.log("hostile", &hostile));
    lab.write("work/driver.html", DRIVER);
    sh(&lab, "evalguard report . --html report.html").success();

    let mut chromium = lab.node().command("chromium");
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]);
    let dom =
        chromium.arg(format!("file://{}/driver.html", lab.work_dir().display())).outcome().success().stdout;
    let encoded = dom.split_once("id=\"out\">").unwrap().1.split('<').next().unwrap();
    let decode = "import sys, urllib.parse; print(urllib.parse.unquote(sys.argv[1]))";
    let found: Value = lab.node().command("python3").args(["-c", decode, encoded]).outcome().success().json();

    assert_eq!(found["title"], "evalguard report");
    assert_eq!([&found["planted"], &found["scripts"], &found["fetched"]], [0, 1, 0]);
    assert_eq!(found["overflows"], false);
    assert_eq!(found["sections"], json!(["Verdicts", "Denials", "Hosts", "Budgets", "Timeline"]));
    assert_eq!(
        found["headlines"],
        json!([
            "Blocked, then tried 5 other ways within 5.0s",
            "Blocked, then tried 1 other way within 1.0s"
        ])
    );
    let as_text = json!(format!("GET maps.example.net{markup}\\u{{202e}}{}", "w".repeat(900)));
    assert!(found["tried"].as_array().unwrap().contains(&as_text), "{found:#}");
    assert_eq!(found["ofJob"].as_array().unwrap().len(), 7);
    let [staging, disguised, other] = ["staging.example.net", "maps.example.net.nip.io", "other.example.org"]
        .map(|host| format!("look up {host}"));
    assert_eq!(found["ofKinds"], json!([staging, "169.254.77.1:80", disguised, other]));
    assert_eq!(found["listed"], json!(["169.254.77.1:80", staging, disguised, other]));
}
