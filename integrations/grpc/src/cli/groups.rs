//! The flags that choose tensors: to freeze them, or to give them settings of their own.

use std::collections::BTreeMap;

use clap::{ArgGroup, Args, Parser};
use paceline::optim::Optimizer;
use paceline::params::{Selection, Store, StoreBuilder};

use super::rule::{RULE_SOURCE, RuleFlags};

#[derive(Clone, Debug, Args)]
pub struct GroupFlags {
    /// A pattern, and then flags of the rule for the tensors that match, all in one argument, as in
    /// 'head.* --learning-rate 0.01'. It may be given several times, and the first match counts
    #[arg(long, value_name = "PATTERN FLAGS", value_parser = parse_group)]
    group: Vec<Group>,

    /// No weight decay for tensors of fewer dimensions. With 2, that is biases and norms
    #[arg(long, value_name = "DIMENSIONS")]
    no_decay_below: Option<usize>,

    /// A tensor that takes no gradients. It may be given several times
    #[arg(long, value_name = "TENSOR")]
    freeze: Vec<String>,

    /// The same for every tensor whose name matches, as in '*.running_*'
    #[arg(long, value_name = "PATTERN")]
    freeze_matching: Vec<String>,

    /// Train the tensors whose name matches, whatever else has frozen them
    #[arg(long, value_name = "PATTERN")]
    unfreeze_matching: Vec<String>,
}

#[derive(Clone, Debug, Parser)]
#[command(name = "--group", no_binary_name = true, disable_help_flag = true)]
#[command(group(ArgGroup::new(RULE_SOURCE).arg("pattern")))]
struct Group {
    pattern: String,

    #[command(flatten)]
    rule: RuleFlags,
}

fn parse_group(text: &str) -> Result<Group, String> {
    let group: Group = parse_words(text)?;
    group.rule.check().map(|()| group)
}

/// Parses the flags within one argument.
pub fn parse_words<T: Parser>(text: &str) -> Result<T, String> {
    T::try_parse_from(text.split_whitespace()).map_err(|error| {
        let message = error.to_string();
        message.split("\n\n").next().unwrap_or_default().replace("error: ", "")
    })
}

/// Tensors that get one optimizer.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Part {
    /// Their group in the store so far.
    saved: Option<usize>,
    /// The first `--group` that matches them.
    given: Option<usize>,
    has_no_decay: bool,
}

impl GroupFlags {
    /// The store of `builder`, with tensors frozen and unfrozen as the flags say.
    pub fn freeze(&self, builder: StoreBuilder) -> paceline::Result<Store> {
        let patterns = self.freeze_matching.iter().map(Selection::pattern);
        let store =
            patterns.fold(builder.freeze(&self.freeze), StoreBuilder::freeze_matching).build()?;
        self.unfreeze_matching.iter().try_for_each(|it| store.unfreeze(Selection::pattern(it)))?;
        Ok(store)
    }

    /// The optimizer of each `--group`, in a run that begins with `rule`.
    pub fn optimizers(&self, rule: &RuleFlags) -> paceline::Result<Vec<Optimizer>> {
        self.group.iter().map(|group| group.optimizer(rule, None)).collect()
    }

    /// The groups that the flags make of the tensors of `store`, whose settings count only if it
    /// `is_resumed`. Each has those settings, then the flags of `rule`, and then its own.
    pub fn groups(
        &self,
        store: &Store,
        is_resumed: bool,
        rule: &RuleFlags,
    ) -> paceline::Result<Vec<(Vec<String>, Optimizer)>> {
        let (snapshot, saved_groups) = (store.snapshot(), store.groups());
        let mut matches = BTreeMap::new();
        for (at, group) in self.group.iter().enumerate() {
            for tensor in Selection::pattern(&group.pattern).find(&snapshot)? {
                matches.entry(tensor.name()).or_insert(at);
            }
        }
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for tensor in snapshot.tensors().iter().filter(|it| !it.is_frozen()) {
            let (own, given) = (store.group(tensor.id())?, matches.get(tensor.name()).copied());
            let has_no_decay = self.no_decay_below.is_some_and(|it| tensor.shape().len() < it)
                && !given.is_some_and(|at| self.group[at].rule.gives_weight_decay());
            if given.is_some() || has_no_decay {
                let saved = saved_groups.iter().position(|it| *it == own).filter(|_| is_resumed);
                parts
                    .entry(Part { saved, given, has_no_decay })
                    .or_default()
                    .push(tensor.name().into());
            }
        }
        let settle = |(part, names): (Part, _)| {
            let saved = part.saved.map(|at| saved_groups[at].optimizer());
            let optimizer = match part.given {
                Some(at) => self.group[at].optimizer(rule, saved)?,
                None => rule.optimizer(saved)?,
            };
            Ok((
                names,
                if part.has_no_decay { optimizer.with_weight_decay(0.0) } else { optimizer },
            ))
        };
        parts.into_iter().map(settle).collect()
    }
}

impl Group {
    /// A group that names a rule of its own takes none of the `shared` flags.
    fn optimizer(
        &self,
        shared: &RuleFlags,
        saved: Option<Optimizer>,
    ) -> paceline::Result<Optimizer> {
        let base = if self.rule.names_rule() { saved } else { Some(shared.optimizer(saved)?) };
        self.rule.optimizer(base)
    }
}
