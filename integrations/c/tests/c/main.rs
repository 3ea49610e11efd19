//! The header, and real C and C++ programs against both libraries.
//!
//! `CC` and `CXX` name the compilers. With `PACELINE_VALGRIND` set, the programs run in valgrind.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

fn here(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {}\n{text}", output.status);
    text
}

enum Link {
    Static,
    Shared,
}

/// Builds `source` with warnings denied, runs it in an empty folder, and gives what it printed.
fn run(source: &Path, link: Link) -> String {
    let (variable, compiler, standard) = match source.extension().unwrap() == "c" {
        true => ("CC", "cc", "-std=c99"),
        false => ("CXX", "c++", "-std=c++17"),
    };
    let (folder, test) = (tempfile::tempdir().unwrap(), env::current_exe().unwrap());
    let (program, libraries) = (folder.path().join("program"), test.parent().unwrap());
    let mut build = Command::new(env::var(variable).unwrap_or(compiler.into()));
    build.args([standard, "-O1", "-g", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I"]);
    build.arg(here("include")).arg(source).arg("-o").arg(&program);
    match link {
        Link::Static => build.arg(libraries.join("libpaceline_c.a")).arg("-ldl"),
        Link::Shared => {
            build.arg("-L").arg(libraries).arg("-lpaceline_c");
            build.arg(format!("-Wl,-rpath,{}", libraries.display()))
        }
    };
    succeed(build.args(["-pthread", "-lm"]));

    let mut command = Command::new(&program);
    if env::var_os("PACELINE_VALGRIND").is_some() {
        command = Command::new("valgrind");
        command.args(["--quiet", "--error-exitcode=99", "--fair-sched=yes", "--leak-check=full"]);
        command.arg(format!("--suppressions={}", here("tests/c/valgrind.supp").display()));
        command.arg("--errors-for-leak-kinds=definite,indirect,possible").arg(&program);
    }
    // cargo's own search path may hold an older copy of the library.
    succeed(command.current_dir(&folder).env_remove("LD_LIBRARY_PATH"))
}

/// In the order of the header.
const MODULES: &[&str] = &[
    "status",
    "values",
    "field",
    "optimizer",
    "builder",
    "store",
    "snapshot",
    "push",
    "state",
    "model_state",
    "model_step",
    "threads",
    "checkpoint",
    "cluster",
    "fleet",
    "publish",
];

/// cbindgen would name a typedef for each use of a wrapper, so this spells them as the plain
/// pointers that they are.
fn unwrap_pointers(mut source: String) -> String {
    let wrappers =
        [("In<", "*const "), ("InOut<", "*mut "), ("Out<", "*mut "), ("Owned<", "*mut ")];
    while let Some((start, wrapper, pointer)) = wrappers
        .iter()
        .filter_map(|(wrapper, pointer)| {
            Some((source.find(&format!(" {wrapper}"))? + 1, wrapper, pointer))
        })
        .min()
    {
        // Wrappers hold only wrappers and plain types, so each one's `>` is among the next ones.
        source.remove(start + source[start..].find('>').unwrap());
        source.replace_range(start..start + wrapper.len(), pointer);
    }
    source
}

#[test]
fn the_header_is_what_cbindgen_writes() {
    let read = |module| fs::read_to_string(here(&format!("src/{module}.rs"))).unwrap();
    let source =
        MODULES.iter().map(read).collect::<String>().replace("//!", "//").replace("<'a, ", "<");
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("lib.rs");
    fs::write(&file, unwrap_pointers(source)).unwrap();
    let config = cbindgen::Config::from_file(here("cbindgen.toml")).unwrap();
    let mut written = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(file)
        .generate()
        .unwrap()
        .write(&mut written);

    let header = here("include/paceline.h");
    if env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&header, &written).unwrap();
    }
    assert!(fs::read(header).unwrap() == written, "the header is out of date: see its first lines");
}

#[test]
#[cfg(target_os = "linux")]
fn the_library_exports_the_header_and_each_function_is_tested_with_null() {
    let header = fs::read_to_string(here("include/paceline.h")).unwrap();
    let code = header.lines().filter(|line| !line.starts_with("//"));
    let names = code.filter_map(|line| Some(line[line.find("paceline_")?..].split_once('(')?.0));
    let mut declared: Vec<&str> = names.collect();
    let library = env::current_exe().unwrap().with_file_name("libpaceline_c.so");
    let symbols = succeed(Command::new("nm").args(["-D", "--defined-only", "-j"]).arg(library));
    let mut exported: Vec<&str> = symbols.lines().collect();
    declared.sort_unstable();
    exported.sort_unstable();
    assert_eq!(declared, exported);

    let read = |file| fs::read_to_string(here(&format!("tests/c/{file}"))).unwrap();
    let tests = ["refusals.c", "model_refusals.c", "check.h"].map(read).concat();
    for name in declared {
        assert!(tests.contains(&format!("{name}(")), "no test of refusals calls {name}");
    }
}

#[test]
fn null_pointers_wrong_lengths_and_unknown_numbers_are_refused() {
    run(&here("tests/c/refusals.c"), Link::Shared);
}

#[test]
fn stores_and_states_train_save_and_load() {
    run(&here("tests/c/training.c"), Link::Shared);
}

#[test]
fn a_whole_model_steps_saves_and_loads() {
    run(&here("tests/c/model.c"), Link::Shared);
    run(&here("tests/c/model_refusals.c"), Link::Shared);
}

#[test]
fn nodes_beat_and_jobs_are_placed() {
    run(&here("tests/c/placement.c"), Link::Shared);
}

#[test]
#[cfg(target_os = "linux")]
fn other_processes_follow_and_push() {
    run(&here("tests/c/publish.c"), Link::Shared);
}

#[test]
fn the_example_trains_from_several_threads() {
    let text = run(&here("examples/train.cpp"), Link::Static);
    assert!(text.contains("version 400,") && text.contains("Active nodes: 4/4"), "{text}");
    let accuracy = text.split_once("accuracy ").unwrap().1.split_once('%').unwrap().0;
    assert!(accuracy.parse::<f64>().unwrap() > 95.0, "{text}");
}

#[test]
fn the_snippet_of_the_guide_runs() {
    let guide = fs::read_to_string(here("../../docs/c.md")).unwrap();
    let snippet = guide.split_once("```c\n").unwrap().1.split_once("```").unwrap().0;
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("guide.c"), snippet).unwrap();
    assert_eq!(run(&folder.path().join("guide.c"), Link::Shared), "0.9 2.1\n");
}
