//! The repository keeps the shape that its docs describe.

mod circles;

use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// The files under `folder` whose names end in `extension`, with their text.
fn files(folder: impl AsRef<Path>, extension: &str) -> Vec<(PathBuf, String)> {
    let paths = read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| match path.extension() {
        Some(its) if its == extension => vec![(path.clone(), read_to_string(path).unwrap())],
        _ if path.ends_with("target") => vec![],
        _ => files(path, extension),
    });
    found.collect()
}

#[test]
fn a_module_imports_only_from_the_layers_above_it() {
    let page = read_to_string("docs/architecture.md").unwrap();
    let rows = page.lines().filter_map(|line| line.strip_prefix("| `")?.split_once("` |"));
    let layers = Vec::from_iter(rows.map(|(names, _)| Vec::from_iter(names.split("`, `"))));
    let layer = |module: &str| layers.iter().position(|names| names.contains(&module));

    let mut imports = 0;
    for (path, text) in files("src", "rs").iter().filter(|(path, _)| !path.ends_with("lib.rs")) {
        let module = Path::new(path.iter().nth(1).unwrap()).file_stem().unwrap().to_str().unwrap();
        let own = layer(module).unwrap_or_else(|| panic!("{module} is in no layer"));
        let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
        for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
            let used = rest.split(|it: char| !it.is_alphanumeric() && it != '_').next().unwrap();
            let allowed = used == module || layer(used).is_some_and(|its| its < own);
            assert!(allowed, "{} imports crate::{rest}", path.display());
            imports += 1;
        }
    }
    assert!(imports > 100);
}

#[test]
fn every_rust_snippet_in_the_docs_is_a_test() {
    let sources = ["src", "integrations", "loom-tests"].map(|folder| files(folder, "rs")).concat();
    let pages = files("docs", "md");
    assert!(pages.len() > 10);
    let compiled = |text: &str| sources.iter().any(|(_, code)| code.contains(text));
    for (path, text) in &pages {
        let included = compiled(&format!("/docs/{}\")", path.file_name().unwrap().display()));
        for block in text.split("```rust").skip(1) {
            // One that rustdoc ignores must be quoted from a test.
            let quoted = block.strip_prefix(",ignore").map(|it| it.split("```").next().unwrap());
            assert!(quoted.map_or(included, compiled), "{}", path.display());
        }
    }
}
