//! Random sequences of set, push, add, save, load, restore and resume, against a plain model: a
//! setting that is given is the one that applies, and nothing else changes with it.

use fastrand::Rng;
use paceline::checkpoint;
use paceline::optim::{Clip, Optimizer, Schedule, Sgd};
use paceline::params::{Store, StoreBuilder};

use crate::Scratch;

/// Rate, decay and momentum. Powers of two keep proportions exact, and so few make equal ones common.
const CHOICES: [&[f64]; 3] = [&[0.0, 0.125, 0.25, 0.5], &[0.0, 0.25], &[0.25, 0.5]];
const CLIPS: [Option<Clip>; 3] = [None, Some(Clip::Value(0.5)), Some(Clip::Value(0.25))];

fn schedule(number: usize) -> Schedule {
    [Schedule::constant(), Schedule::cosine(9, 0.25), Schedule::linear(20, 0.5)][number].clone()
}

fn sgd([rate, decay, momentum]: [f64; 3]) -> Optimizer {
    Sgd::new(rate).weight_decay(decay).momentum(momentum).into()
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

#[derive(Clone, Copy, Debug)]
struct Setting<T> {
    first: T,
    now: T,
}

fn given<T: Copy>(value: T) -> Setting<T> {
    Setting { first: value, now: value }
}

impl<T: Copy + PartialEq> Setting<T> {
    /// A program mostly gives what it first did. Says whether that differs from what was saved.
    fn resume(&mut self, rng: &mut Rng, choices: &[T]) -> bool {
        let (saved, first) =
            (self.now, if rng.u8(..5) > 0 { self.first } else { pick(rng, choices) });
        *self = if first == self.first { *self } else { given(first) };
        first != saved
    }
}

#[derive(Clone, Debug)]
struct Group {
    settings: [Setting<f64>; 3],
    share: Option<f64>,
}

#[derive(Clone, Debug)]
struct Tensor {
    group: Option<usize>,
    frozen: Setting<bool>,
    weight: f64,
    velocity: f64,
    steps: u64,
}

#[derive(Clone, Debug)]
struct Model {
    groups: Vec<Group>,
    tensors: Vec<Tensor>,
    clip: Setting<usize>,
    schedule: Setting<usize>,
    steps: u64,
}

impl Model {
    fn new(rng: &mut Rng) -> Self {
        let (groups, tensors) = (vec![], vec![]);
        let mut model = Self { groups, tensors, clip: given(0), schedule: given(0), steps: 0 };
        let groups = [model.add_group(rng), model.add_group(rng)];
        [Some(groups[0]), Some(groups[1]), None].into_iter().for_each(|it| model.add_tensor(it));
        model
    }

    fn rate(&self, group: usize) -> f64 {
        self.groups[group].settings[0].now
    }

    fn optimizer(&self, group: usize) -> Optimizer {
        sgd(self.groups[group].settings.map(|it| it.now))
    }

    /// Two rates of 0 that are given together move together. Nothing else follows a rate of 0.
    fn fix_share(&mut self, group: usize, given_together: bool) {
        let (own, default) = (self.rate(group), self.rate(0));
        let equal = (given_together && own == default).then_some(1.0);
        self.groups[group].share = equal.or((default > 0.0).then_some(own / default));
    }

    fn add_group(&mut self, rng: &mut Rng) -> usize {
        self.groups.push(Group { settings: CHOICES.map(|it| given(pick(rng, it))), share: None });
        self.fix_share(self.groups.len() - 1, true);
        self.groups.len() - 1
    }

    fn add_tensor(&mut self, group: Option<usize>) {
        let frozen = given(group.is_none());
        self.tensors.push(Tensor { group, frozen, weight: 1.0, velocity: 0.0, steps: 0 });
    }

    fn effective_rate(&self, tensor: &Tensor) -> f64 {
        let schedule = schedule(self.schedule.now);
        let factor =
            schedule.factor(if schedule.counts_global_steps() { self.steps } else { tensor.steps });
        tensor.group.filter(|_| !tensor.frozen.now).map_or(0.0, |it| self.rate(it) * factor)
    }

    /// The store that the program first gives.
    fn program(&self) -> Store {
        let first = |group: usize| sgd(self.groups[group].settings.map(|it| it.first));
        let builder = Store::builder().optimizer(first(0)).clip(CLIPS[self.clip.first]);
        let mut builder = builder.schedule(schedule(self.schedule.first));
        let names = |wanted: &dyn Fn(&Tensor) -> bool| -> Vec<_> {
            let all = 0..self.tensors.len();
            all.filter(|&at| wanted(&self.tensors[at])).map(|at| at.to_string()).collect()
        };
        for group in 1..self.groups.len() {
            builder = builder.group(names(&|it| it.group == Some(group)), first(group));
        }
        let builder = names(&|_| true).iter().fold(builder, |it, name| it.tensor(name, [], [9.0]));
        builder.freeze(names(&|it| it.frozen.first)).build().unwrap()
    }

    #[track_caller]
    fn check(&self, store: &Store, context: &str) {
        let own = (CLIPS[self.clip.now], schedule(self.schedule.now), self.steps, self.rate(0));
        let found = (store.clip(), store.schedule(), store.global_step(), store.learning_rate());
        assert_eq!(found, own, "{context}");
        let snapshot = store.snapshot();
        for (tensor, info) in self.tensors.iter().zip(snapshot.tensors()) {
            let optimizer = store.group(info.id()).ok().map(|it| it.optimizer());
            let rate = store.effective_learning_rate(info.id()).unwrap();
            let own = tensor.group.map(|it| self.optimizer(it));
            let own = (own, tensor.frozen.now, self.effective_rate(tensor));
            assert_eq!((optimizer, info.is_frozen(), rate), own, "{context} {info:?}");
            let weight = f64::from(snapshot.get(info.id()).unwrap()[0]);
            assert!((weight - tensor.weight).abs() < 1e-4, "{context} {weight} {tensor:?}");
        }
    }
}

struct Trial {
    rng: Rng,
    store: Store,
    model: Model,
    saved: (StoreBuilder, Model),
}

impl Trial {
    fn set(&mut self) {
        let Self { rng, store, model, .. } = self;
        let (at, field) = (rng.usize(..model.tensors.len()), rng.usize(..3));
        match (rng.u8(..7), model.tensors[at].group) {
            (0 | 1, _) => {
                let rate = pick(rng, CHOICES[0]);
                store.set_learning_rate(rate).unwrap();
                for Group { settings: [own, ..], share } in &mut model.groups {
                    own.now = share.map_or(own.now, |share| share * rate);
                }
            }
            (2, _) => {
                model.clip.now = rng.usize(..3);
                store.set_clip(CLIPS[model.clip.now]).unwrap();
            }
            (3, _) => {
                model.schedule.now = rng.usize(..3);
                store.set_schedule(schedule(model.schedule.now)).unwrap();
            }
            (5 | 6, Some(group)) => {
                let (before, value) = (model.rate(group), pick(rng, CHOICES[field]));
                model.groups[group].settings[field].now = value;
                let handle = store.group(at.to_string()).unwrap();
                match field {
                    0 => handle.set_learning_rate(value).unwrap(),
                    1 => handle.set_weight_decay(value).unwrap(),
                    _ => handle.set_optimizer(model.optimizer(group)).unwrap(),
                }
                let moved = model.rate(group) != before;
                let others =
                    (1..model.groups.len()).filter(|it| moved && [0, *it].contains(&group));
                others.for_each(|it| model.fix_share(it, false));
            }
            _ => {
                let (Tensor { group, frozen, .. }, name) =
                    (&mut model.tensors[at], [at.to_string()]);
                frozen.now ^= true;
                group.get_or_insert(0);
                if frozen.now { store.freeze(name) } else { store.unfreeze(name) }.unwrap();
            }
        }
    }

    fn push(&mut self) {
        let Self { rng, store, model, .. } = self;
        let (before, mut gradients) = (model.clone(), Vec::new());
        let gradient =
            if let Some(Clip::Value(limit)) = CLIPS[model.clip.now] { limit } else { 1.0 };
        for (at, tensor) in model.tensors.iter_mut().enumerate() {
            let Some(group) = tensor.group.filter(|_| rng.bool()) else { continue };
            gradients.push((at.to_string(), &[1.0]));
            if !tensor.frozen.now {
                let [_, decay, momentum] = before.groups[group].settings.map(|it| it.now);
                tensor.velocity = momentum * tensor.velocity + gradient + decay * tensor.weight;
                tensor.weight -= before.effective_rate(tensor) * tensor.velocity;
                (tensor.steps, model.steps) = (tensor.steps + 1, before.steps + 1);
            }
        }
        store.push(gradients).unwrap();
    }

    fn add(&mut self) {
        let Self { rng, store, model, .. } = self;
        let mut more = Store::builder().tensor(model.tensors.len().to_string(), [], [1.0]);
        let group = if rng.bool() { model.add_group(rng) } else { 0 };
        if group != 0 {
            more = more.optimizer(model.optimizer(group));
        }
        store.add_tensors(more).unwrap();
        model.add_tensor(Some(group));
    }

    fn save(&mut self) {
        let scratch = Scratch::new();
        checkpoint::save(&self.store, scratch.path("a")).unwrap();
        self.saved = (checkpoint::load(scratch.path("a")).unwrap(), self.model.clone());
    }

    fn load(&mut self) {
        let (rng, (mut builder, mut model)) = (&mut self.rng, self.saved.clone());
        if rng.bool() {
            let before = model.rate(0);
            model.groups[0].settings = CHOICES.map(|it| given(pick(rng, it)));
            builder = builder.optimizer(model.optimizer(0));
            let moved = model.rate(0) != before;
            (1..model.groups.len()).filter(|_| moved).for_each(|it| model.fix_share(it, true));
        }
        if rng.bool() {
            let (at, group) = (rng.usize(..model.tensors.len()), model.add_group(rng));
            (model.tensors[at].group, model.tensors[at].frozen) = (Some(group), given(false));
            builder = builder.group([at.to_string()], model.optimizer(group));
        }
        if rng.bool() {
            model.clip = given(rng.usize(..3));
            builder = builder.clip(CLIPS[model.clip.now]);
        }
        (self.store, self.model) = (builder.build().unwrap(), model);
    }

    fn restore(&mut self) {
        let (builder, saved) = self.saved.clone();
        let fits = saved.tensors.len() == self.model.tensors.len();
        assert_eq!(self.store.restore(builder).is_ok(), fits);
        for (tensor, old) in self.model.tensors.iter_mut().zip(saved.tensors).filter(|_| fits) {
            let (velocity, steps) = tensor.group.map_or((0.0, 0), |_| (old.velocity, old.steps));
            *tensor = Tensor { weight: old.weight, velocity, steps, ..*tensor };
            self.model.steps = saved.steps;
        }
    }

    fn resume(&mut self) {
        let (rng, (builder, saved)) = (&mut self.rng, self.saved.clone());
        let mut model = saved.clone();
        let mut differs =
            model.clip.resume(rng, &[0, 1, 2]) | model.schedule.resume(rng, &[0, 1, 2]);
        for tensor in &mut model.tensors {
            let was = tensor.frozen.first;
            differs |= tensor.frozen.resume(rng, &[false, true]);
            match (was, tensor.frozen.first) {
                (false, true) => (tensor.group, tensor.velocity, tensor.steps) = (None, 0.0, 0),
                (true, false) => tensor.group = Some(0),
                _ => {}
            }
        }
        for group in 0..model.groups.len() {
            let used = group == 0 || model.tensors.iter().any(|it| it.group == Some(group));
            for (setting, choices) in model.groups[group].settings.iter_mut().zip(CHOICES) {
                differs |= setting.resume(rng, choices) && used;
            }
            if [0, group].iter().any(|&it| model.rate(it) != saved.rate(it)) {
                model.fix_share(group, true);
            }
        }
        (self.store, self.model) = (model.program(), model);
        assert_eq!(!self.store.resume(builder).unwrap().is_empty(), differs);
    }
}

#[test]
fn a_setting_that_is_given_applies_and_no_other_changes() {
    type Action = fn(&mut Trial);
    let actions: [(&str, Action, usize); 7] = [
        ("set", Trial::set, 8),
        ("push", Trial::push, 5),
        ("add", Trial::add, 1),
        ("save", Trial::save, 2),
        ("load", Trial::load, 1),
        ("restore", Trial::restore, 1),
        ("resume", Trial::resume, 2),
    ];
    let actions: Vec<_> = actions.iter().flat_map(|it| [it].repeat(it.2)).collect();
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut model = Model::new(&mut rng);
        model.tensors.iter_mut().for_each(|it| it.weight = 9.0);
        let (store, mut context) = (model.program(), format!("seed {seed}:"));
        let mut trial = Trial { rng, saved: (store.to_builder(), model.clone()), store, model };
        for _ in 0..60 {
            let (name, action, _) = pick(&mut trial.rng, &actions);
            context = format!("{context} {name}");
            action(&mut trial);
            trial.model.check(&trial.store, &context);
        }
    }
}
