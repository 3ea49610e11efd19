//! The flags of `paceline-server` for each rule, for compact moments and for averaged weights.
#![cfg(unix)]

use paceline::checkpoint;
use paceline::optim::MomentFormat::{Bits8, Bits16};
use paceline::optim::{Adam, AdamW, Lion, NAdam, Optimizer, RAdam, RmsProp, Sgd};

use crate::process::Process;
use crate::settings::{all, folder_with_model, model, optimizers, run, run_until_told};
use crate::values;

#[test]
fn each_rule_has_the_bits_of_a_local_store_across_a_restart_that_gives_only_its_rate() {
    let rms = RmsProp::new(0.1).alpha(0.5).momentum(0.25).centered(true).eps(0.1);
    let nadam = NAdam::new(0.1).momentum_decay(0.5).decoupled_weight_decay(true).weight_decay(0.2);
    let radam = RAdam::new(0.1).decoupled_weight_decay(true).betas(0.5, 0.6);
    let sgd = Sgd::new(0.1).momentum(0.5).nesterov(true).maximize(true);
    let cases: [(&str, &str, Optimizer); 6] = [
        ("rmsprop", "--alpha 0.5 --momentum 0.25 --centered --eps 0.1", rms.into()),
        ("nadam", "--momentum-decay 0.5 --decoupled-weight-decay --weight-decay 0.2", nadam.into()),
        ("radam", "--decoupled-weight-decay --betas 0.5 0.6", radam.into()),
        ("lion", "--moments 8bit", Lion::new(0.1).moment_format(Bits8).into()),
        (
            "adamw",
            "--amsgrad --moments 16bit",
            AdamW::new(0.1).amsgrad(true).moment_format(Bits16).into(),
        ),
        ("sgd", "--momentum 0.5 --nesterov --maximize", sgd.into()),
    ];
    for (name, flags, rule) in cases {
        let (folder, local) = (folder_with_model(), model().optimizer(rule).build().unwrap());
        for flags in [flags, ""] {
            let store = run(&folder, &format!("--optimizer {name} --learning-rate 0.1 {flags}"));
            local.push([("fc.weight", &[1.0])]).unwrap();
            assert_eq!(optimizers(&store), all([rule; 4]), "{name} {flags}");
            assert_eq!(values(&store, "fc.weight"), values(&local, "fc.weight"), "{name} {flags}");
        }
    }
}

#[test]
fn a_restart_converts_the_moments_of_the_groups_that_it_names() {
    let folder = folder_with_model();
    let rule = Adam::new(0.1).amsgrad(true).maximize(true).average_decay(0.5);
    run(&folder, "--optimizer adam --learning-rate 0.1 --amsgrad --maximize --average-decay 0.5");
    let told = ["the moment format of \"fc.weight\" and 1 more is Bits8, as now given"];
    let store = run_until_told(&folder, "--group '*.weight --moments 8bit'", &told);
    let compact = rule.moment_format(Bits8);
    assert_eq!(optimizers(&store), all([compact, rule, compact, rule]));

    let flags =
        "--optimizer adamw --learning-rate 0.1 --maximize false --average-decay none --group *";
    let store = run_until_told(&folder, flags, &["the direction of"]);
    let rule = AdamW::new(0.1).amsgrad(true).weight_decay(0.0);
    let compact = rule.moment_format(Bits8);
    assert_eq!(optimizers(&store), all([compact, rule, compact, rule]));
}

#[test]
fn averaged_weights_survive_a_restart_and_can_be_exported() {
    let folder = folder_with_model();
    let local = model().optimizer(Sgd::new(1.0).average_decay(0.75)).build().unwrap();
    let first = "--optimizer sgd --learning-rate 1 --average-decay 0.75";
    for (flags, is_averaged) in [(first, false), ("--export-averaged", true), ("", false)] {
        run(&folder, &format!("--export out {flags}"));
        local.push([("fc.weight", &[1.0])]).unwrap();
        let (weights, out) =
            (local.snapshot(), checkpoint::load(folder.path().join("out")).unwrap());
        let expected = if is_averaged { weights.averaged() } else { weights };
        assert_eq!(values(&out.build().unwrap(), "fc.weight"), expected.get("fc.weight").unwrap());
    }
    assert_ne!(local.snapshot().averaged().get("fc.weight").unwrap(), values(&local, "fc.weight"));
}

#[test]
fn a_flag_that_its_rule_lacks_ends_the_start() {
    let folder = folder_with_model();
    for (flags, words) in [
        ("--optimizer lion --learning-rate 1 --eps 1", "--eps is not for lion"),
        ("--optimizer nadam --learning-rate 1 --amsgrad", "--amsgrad is not for nadam"),
        ("--optimizer rmsprop --learning-rate 1 --momentum 1 --nesterov", "--nesterov is not for"),
        ("--optimizer rmsprop --learning-rate 1 --alpha 2", "alpha"),
        ("--centered", "--optimizer"),
        ("--average-decay 2", "average_decay"),
        ("--export out --export-averaged", "needs --average-decay"),
        ("--export out --export-averaged --model model", "needs --average-decay"),
    ] {
        Process::server(folder.path(), flags).fail(words);
    }
}
