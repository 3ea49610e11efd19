//! The files of a crate depend on each other one way.
//!
//! A file depends on another if it names an item that is defined there, whichever re-exports the
//! path goes through, or if it calls on `self` a method that the other adds to the same type.
//! Comments and unit tests do not count. This reads text and knows no types, so it misses calls of
//! such methods on other values.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use crate::files;

/// A module's path below the crate's root, or a path as the code writes it.
type Segments<'a> = Vec<&'a str>;

/// The one dependency that may close a circle: `Error` and `CheckpointError` contain each other.
const RECURSIVE: (&[&str], &[&str]) = (&["error", "checkpoint"], &["error"]);

struct Module<'a> {
    tokens: Vec<&'a str>,
    /// The paths in its `use` items.
    imports: Vec<Segments<'a>>,
    /// The paths that it depends on: all but those that it only re-exports.
    needs: Vec<Segments<'a>>,
}

impl<'a> Module<'a> {
    fn parse(text: &'a str) -> Self {
        let code = text.split("\nmod tests {").next().unwrap().lines();
        let tokens = Vec::from_iter(code.flat_map(|line| tokens(line.split("//").next().unwrap())));
        let (mut imports, mut needs, mut at) = (Vec::new(), Vec::new(), 0);
        while at < tokens.len() {
            let (before, mut paths) = (&tokens[..at], Vec::new());
            at = read_paths(&tokens, at, Vec::new(), &mut paths);
            if before.ends_with(&["use"]) {
                imports.extend(paths.clone());
            }
            let is_export = before.ends_with(&["pub", "use"]) || before.ends_with(&[")", "use"]);
            let is_used = |name| tokens.iter().filter(|&&token| token == name).count() > 1;
            paths.retain(|path| path.len() > 1 && (!is_export || is_used(path[path.len() - 1])));
            if !before.ends_with(&["(", "in"]) {
                needs.extend(paths);
            }
        }
        Self { tokens, imports, needs }
    }

    fn defines(&self, name: &str) -> bool {
        let kinds = ["const", "enum", "fn", "static", "struct", "trait", "type"];
        self.tokens.windows(2).any(|pair| kinds.contains(&pair[0]) && pair[1] == name)
    }

    /// For its `impl` blocks: each type, with the name of each function that follows the tokens `lead`.
    fn in_impls(&self, lead: &[&str]) -> BTreeSet<(&'a str, &'a str)> {
        let (mut found, mut owner, mut depth) = (BTreeSet::new(), None, 0);
        for (at, &token) in self.tokens.iter().enumerate() {
            depth += i32::from(token == "{") - i32::from(token == "}");
            if depth == 0 && token == "impl" {
                owner = implemented(&self.tokens[at + 1..]);
            } else if depth == 0 && token == "}" {
                owner = None;
            } else if self.tokens[..at].ends_with(lead)
                && ["(", "<", "::"].contains(&self.tokens[at + 1])
            {
                found.extend(owner.map(|owner| (owner, token)));
            }
        }
        found
    }
}

/// Words, `::`, and single other characters.
fn tokens(mut line: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        line = line.trim_start();
        let word = line.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(line.len());
        let mark = if line.starts_with("::") { 2 } else { line.chars().next()?.len_utf8() };
        let token;
        (token, line) = line.split_at(word.max(mark));
        Some(token)
    })
}

/// Adds the paths of the tree that starts at `at`, such as `a::{b, c::d}`, and gives where it ends.
fn read_paths<'a>(
    tokens: &[&'a str],
    mut at: usize,
    mut path: Segments<'a>,
    paths: &mut Vec<Segments<'a>>,
) -> usize {
    if tokens[at] == "{" && !path.is_empty() {
        while tokens[at] != "}" {
            let is_item = ["{", ","].contains(&tokens[at]) && tokens[at + 1] != "}";
            at = if is_item { read_paths(tokens, at + 1, path.clone(), paths) } else { at + 1 };
        }
    } else {
        path.push(tokens[at]);
        if tokens.get(at + 1) == Some(&"::") {
            return read_paths(tokens, at + 2, path, paths);
        }
        paths.push(path);
    }
    at + 1
}

/// The type in the `header` of an `impl` block: its last word outside angle brackets.
fn implemented<'a>(header: &[&'a str]) -> Option<&'a str> {
    let mut depth = 0;
    let header = header.iter().copied().take_while(|token| !["{", "where"].contains(token));
    let outside = header.filter(|&token| {
        depth += i32::from(token == "<") - i32::from(token == ">");
        depth == 0 && token != ">"
    });
    outside.last()
}

struct Crate<'a>(BTreeMap<Segments<'a>, Module<'a>>);

impl<'a> Crate<'a> {
    /// The paths of `files` are relative to the folder of the crate's root.
    fn parse(files: &'a [(PathBuf, String)]) -> Self {
        let modules = files.iter().filter(|(path, _)| !path.ends_with("tests.rs"));
        let modules = modules.map(|(path, text)| {
            let stems =
                path.iter().map(|part| Path::new(part).file_stem().unwrap().to_str().unwrap());
            (stems.filter(|stem| !["mod", "lib"].contains(stem)).collect(), Module::parse(text))
        });
        Self(modules.collect())
    }

    /// The module that defines what `path` names in `from`, if that is in this crate.
    fn resolve(&self, from: &[&'a str], path: &[&'a str]) -> Option<Segments<'a>> {
        let mut module = from.to_vec();
        for (at, &segment) in path.iter().enumerate() {
            let child = [&module[..], &[segment]].concat();
            match segment {
                "crate" => module.clear(),
                "super" => _ = module.pop(),
                "self" | "*" => {}
                _ if self.0.contains_key(&child) => module = child,
                _ if at == 0 => return None,
                name => {
                    let here = self.0.get(&module)?;
                    let import = |name| here.imports.iter().find(|it| it.last() == Some(&name));
                    return match import(name) {
                        _ if here.defines(name) => Some(module),
                        Some(import) => self.resolve(&module, import),
                        // It is one of the names that a glob brings in.
                        None if import("*").is_some() => None,
                        None => Some(module),
                    };
                }
            }
        }
        Some(module)
    }

    /// For each module, the others that it depends on.
    fn graph(&self) -> BTreeMap<&Segments<'a>, BTreeSet<Segments<'a>>> {
        // A type is known by its name and by the module that defines it.
        let methods = |path: &Segments<'a>, lead: &[&str]| {
            let home = |owner| self.resolve(path, &["self", owner]);
            let found = self.0[path].in_impls(lead).into_iter();
            Vec::from_iter(found.map(|(owner, method)| (home(owner), owner, method)))
        };
        let defined = self.0.keys().flat_map(|path| {
            methods(path, &["fn"]).into_iter().map(move |method| (method, path.clone()))
        });
        let defined = BTreeMap::from_iter(defined);
        let edges = self.0.iter().map(|(path, module)| {
            let named = module.needs.iter().filter_map(|need| self.resolve(path, need));
            let called = methods(path, &["self", "."]).into_iter();
            let called = called.filter_map(|method| defined.get(&method).cloned());
            let counts =
                |other: &Segments<'_>| other != path && (&path[..], &other[..]) != RECURSIVE;
            (path, named.chain(called).filter(counts).collect())
        });
        edges.collect()
    }

    /// The shortest circle through each module that is on one.
    fn circles(&self) -> Vec<String> {
        let graph = self.graph();
        let through = |start: &Segments<'a>| {
            let (mut walks, mut seen) = (VecDeque::from([vec![start]]), BTreeSet::new());
            while let Some(walk) = walks.pop_front() {
                for next in graph.get(walk[walk.len() - 1]).into_iter().flatten() {
                    if next == start {
                        return Some(
                            Vec::from_iter(walk.iter().map(|it| it.join("::"))).join(" -> "),
                        );
                    } else if seen.insert(next) {
                        walks.push_back([&walk[..], &[next]].concat());
                    }
                }
            }
            None
        };
        self.0.keys().filter_map(through).collect()
    }
}

#[test]
fn no_files_depend_on_each_other_in_a_circle() {
    for root in ["src", "integrations/mpi/src"] {
        let relative = |(path, text): (PathBuf, _)| (path.strip_prefix(root).unwrap().into(), text);
        let files = Vec::from_iter(files(root, "rs").into_iter().map(relative));
        let source = Crate::parse(&files);
        let circles = source.circles();
        assert!(circles.is_empty(), "circles in {root}: {circles:#?}");
        assert!(source.graph().values().map(BTreeSet::len).sum::<usize>() >= 2 * files.len());
    }
}

/// The circles in a crate where `m::b` imports from `m::a`, which has this `text`.
fn circles_with(text: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod m;"),
        ("m/mod.rs", "mod a; mod b; mod c; pub use b::B; pub(crate) use a::A;"),
        ("m/a.rs", text),
        ("m/b.rs", "use super::a::A; pub struct B; impl<T> A<T> { pub(super) fn late(&self) {} }"),
        ("m/c.rs", "pub fn f() -> super::b::B {}"),
    ];
    Crate::parse(&files.map(|(path, text)| (path.into(), text.into()))).circles()
}

#[test]
fn a_circle_is_seen_however_it_is_written() {
    for text in [
        "use super::b::B;",
        "use super::B;",
        "use super::{b::{self as other}, c};",
        "use crate::m::{\n    c,\n    B,\n};",
        "fn f(_: crate::m::b::B) {}",
        "pub struct A<T>(T); impl<T> A<T> { fn early(&self) { self.late() } }",
    ] {
        assert_eq!(circles_with(text)[..2], ["m::a -> m::b", "m::b -> m::a"], "{text}");
    }
    assert_eq!(circles_with("use super::c;")[0], "m::a -> m::c -> m::b");
}

#[test]
fn comments_unit_tests_and_other_types_make_no_circle() {
    for text in [
        "/// See [`B`](super::B).",
        "#[cfg(test)]\nmod tests {\n    use crate::m::B;\n}",
        "struct Other; impl Other { fn early(&self) { self.late() } }",
    ] {
        assert_eq!(circles_with(text), [""; 0], "{text}");
    }
}
