//! The examples of a page in docs/.

use std::fs;
use std::path::Path;

use super::docker::IMAGE;

/// The one fenced block of `page` that holds `text`, with the lab's image for `IMAGE`.
#[track_caller]
pub fn example(page: &str, text: &str) -> String {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("docs").join(page);
    let whole = fs::read_to_string(path).expect("the page exists");
    let blocks = whole.split("\n```").skip(1).step_by(2).filter_map(|block| Some(block.split_once('\n')?.1));
    let found: Vec<_> = blocks.filter(|block| block.contains(text)).collect();
    assert_eq!(found.len(), 1, "one example of {page} should hold {text:?}");
    format!("{}\n", found[0].replace("IMAGE", IMAGE))
}
