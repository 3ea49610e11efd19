//! Lists the tests of `programs.rs` as ignored in a build that lacks their features.

macro_rules! absent {
    ($($name:ident),*) => {$(
        #[test]
        #[ignore = "needs the features prometheus and alertmanager, and Debian's programs; .ci/monitor runs it"]
        fn $name() {
            panic!("built without the features prometheus and alertmanager");
        }
    )*};
}

absent!(
    promtool_accepts_every_metric_and_the_example_rules,
    prometheus_scrapes_a_running_trainer_and_reads_hostile_names_back,
    alertmanager_receives_an_alert_and_its_resolution_and_passes_both_on
);
