//! Holds the layering that docs/architecture.md describes.

use std::fs;
use std::path::Path;

use regex::Regex;

/// The modules of `src`, lowest first. Each may name only those before it.
const LAYERS: [&str; 22] = [
    "error",
    "atomic",
    "roles",
    "exec",
    "store",
    "formats",
    "source",
    "sort",
    "pipeline",
    "features",
    "late",
    "sql",
    "analysis",
    "query",
    "loader",
    "transform",
    "export",
    "cluster",
    "torch",
    "binding",
    "train",
    "cli",
];

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The file's text without its comments, which may link to anything, and without its unit tests.
fn code_of(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| *line != "#[cfg(test)]");
    lines.filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

fn rust_files(folder: &str) -> Vec<std::path::PathBuf> {
    let pattern = format!("{}/{folder}/**/*.rs", glob::Pattern::escape(root().to_str().unwrap()));
    glob::glob(&pattern).unwrap().map(Result::unwrap).collect()
}

/// The module that `crate::name` leads to: `name` itself, or the one that `lib.rs` exports it from.
fn module_behind(name: &str) -> String {
    let export = Regex::new(&format!(r"pub use (\w+)::[^;]*\b{name}\b")).unwrap();
    let lib = code_of(&root().join("src/lib.rs"));
    export.captures(&lib).map_or(name, |found| found.get(1).unwrap().as_str()).to_owned()
}

/// The names that `code` takes from the crate's root. It is `depth` modules below that root.
fn names_from_root(code: &str, depth: usize) -> Vec<String> {
    let path = Regex::new(&format!(r"\b(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*\}};)")).unwrap();
    let first_segment = Regex::new(r"(?:^|[{,]\s*)(\w+)").unwrap();
    let mut names = Vec::new();
    for found in path.captures_iter(code) {
        names.extend(first_segment.captures_iter(&found[1]).map(|name| name[1].to_owned()));
    }
    names
}

#[test]
fn each_module_uses_only_lower_layers() {
    let level = |module: &str| LAYERS.iter().position(|layer| *layer == module);
    let (mut uses, mut upward) = (0, Vec::new());
    for file in rust_files("src") {
        let inside = file.strip_prefix(root().join("src")).unwrap().with_extension("");
        let modules: Vec<&str> =
            inside.iter().map(|part| part.to_str().unwrap()).filter(|part| *part != "mod").collect();
        if matches!(modules[..], ["lib" | "main"]) {
            continue;
        }
        let own = level(modules[0]).unwrap_or_else(|| panic!("{} is not listed in LAYERS", modules[0]));
        for name in names_from_root(&code_of(&file), modules.len()) {
            let used = level(&name).or_else(|| level(&module_behind(&name)));
            uses += usize::from(used.is_some());
            if used > Some(own) {
                upward.push(format!("{} uses {name}", file.display()));
            }
        }
    }
    assert_eq!(upward, Vec::<String>::new());
    assert!(uses > 100, "only {uses} uses were found, so the search itself is broken");
}

#[test]
fn no_file_is_compiled_twice() {
    for folder in ["src", "crates", "python/src", "fuzz/fuzz_targets"] {
        for file in rust_files(folder) {
            assert!(!code_of(&file).contains("#[path"), "{}", file.display());
        }
    }
}

#[test]
fn the_small_crates_need_neither_datafusion_nor_libtorch() {
    for name in ["common", "tensor", "csv", "image"] {
        let manifest = fs::read_to_string(root().join(format!("crates/{name}/Cargo.toml"))).unwrap();
        let is_heavy = |line: &&str| {
            ["datafusion", "ballista", "tch", "torch-sys"].iter().any(|heavy| line.starts_with(heavy))
        };
        assert_eq!(manifest.lines().find(is_heavy), None, "colfeed-{name}");
    }
}
