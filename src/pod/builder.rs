//! A pod's settings.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::cadence::{Cadence, Every};
use super::control::Control;
use super::failure::{FailureKind, Recovery};
use super::figures::Figures;
use super::handle::Pod;
use super::hook::{Boundary, Hook};
use super::jobs::Devices;
use super::mechanism::Mechanism;
use super::mode::{Mode, Preset};
use super::pauses::Pauses;
use super::record::{Metadata, check_key};
use super::recovery;
use super::refusal::{OnRefusal, RefusalCounts};
use super::saves::{ResumeCheck, Saves};
use super::settings::Settings;
use super::shared::PodInner;
use super::state::RunState;
use super::tables::Tables;
use super::unused::UnusedTensors;
use super::warning::WarningKind;
use crate::checkpoint::Folder;
use crate::cluster::{Cluster, ClusterBuilder};
use crate::collective::Barriers;
use crate::error::{BoxError, Result, require};
use crate::params::{Embedding, Store};
use crate::scheduler::DeviceSpec;
use crate::shards::{MAX_WORKERS, Progress, ShardsBuilder};
use crate::sync::{Background, Deadline, Process, Swap};

/// The settings of a [`Pod`]. Its workers, epochs, lease timeout and clock are those of its shards.
#[derive(Clone)]
#[must_use]
pub struct PodBuilder {
    store: Store,
    shards: ShardsBuilder,
    settings: Settings,
    folder: Option<Folder>,
    health: Option<ClusterBuilder>,
    sweep_interval: Option<Duration>,
    devices: Vec<DeviceSpec>,
    tables: Vec<(String, Embedding)>,
    metadata: Metadata,
    check_resume: Option<Arc<ResumeCheck>>,
    hook: Option<(Every, Arc<Hook>)>,
}

impl Pod {
    /// Begins a run that trains `store` on `shards`. Batches that the store's ledger has are done.
    pub fn builder(store: &Store, shards: ShardsBuilder) -> PodBuilder {
        let settings = Settings {
            mode: Mode::default(),
            spares: 0,
            recoveries: FailureKind::ALL.map(FailureKind::default_recovery),
            recovery_timeout: Duration::from_secs(60),
            failure_limit: 3,
            retries: 2,
            refusal: OnRefusal::Stop,
        };
        let sweep_interval = Some((shards.rules.lease_timeout / 8).clamp(MILLISECOND, SECOND));
        PodBuilder {
            store: store.clone(),
            shards,
            settings,
            folder: None,
            health: None,
            sweep_interval,
            devices: Vec::new(),
            tables: Vec::new(),
            metadata: Metadata::new(),
            check_resume: None,
            hook: None,
        }
    }
}

impl PodBuilder {
    /// How gradients reach the store. The default is [`Mode::asynchronous`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Resumes from the newest intact checkpoint in `folder`, if there is one, and saves there: as
    /// often as the folder says, after each hook, and when the run finishes, fails or is shut down.
    /// No other process can save there until then.
    ///
    /// The store takes the saved weights, optimizer state and ledger. A setting that was changed
    /// while training continues too, unless the store now has another than the run began with.
    /// Each such difference is a [warning](Pod::warnings).
    pub fn checkpoints(self, folder: impl Into<Option<Folder>>) -> Self {
        Self { folder: folder.into(), ..self }
    }

    /// Keeps `value` under `key` in every checkpoint, in place of any saved under that key. Keys
    /// that start with `pod.` are refused.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Shows `check` the metadata of the checkpoint that the pod is about to resume from. If it
    /// gives an error, so does [`build`](Self::build), and nothing has changed.
    pub fn check_resume(
        self,
        check: impl Fn(&BTreeMap<String, String>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { check_resume: Some(Arc::new(check)), ..self }
    }

    /// Lets commits carry [sparse gradients](super::Update::sparse_gradient) for `table`, under
    /// `name`. Saves cover the table, and a resume or a rollback restores it in place.
    pub fn embedding(mut self, name: impl Into<String>, table: &Embedding) -> Self {
        self.tables.push((name.into(), table.clone()));
        self
    }

    /// Calls `hook` once at the end of each epoch, or every few steps, within some worker's `take`.
    /// No later batch is handed out until it returns, and a pod with a folder then saves.
    ///
    /// If it gives an error, panics or outlasts the take timeout, the run stops and is saved as it
    /// was before the call, so a resumed run calls it again. A pod has one hook at most.
    pub fn hook(
        self,
        every: Every,
        hook: impl Fn(&Boundary<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { hook: Some((every, Arc::new(hook))), ..self }
    }

    /// What is done about failures of `kind`. [`FailureKind`] gives the defaults.
    pub fn recovery(mut self, kind: FailureKind, recovery: Recovery) -> Self {
        self.settings.recoveries[kind as usize] = recovery;
        self
    }

    /// How many [spares](Recovery::Spare) there are. They have the ranks after the workers'. The
    /// default is 0.
    pub fn spares(mut self, spares: usize) -> Self {
        self.settings.spares = spares;
        self
    }

    /// How long a restart or a spare is waited for, and how long the run may be left without any
    /// worker by a failure. The default is 60 s.
    pub fn recovery_timeout(mut self, timeout: Duration) -> Self {
        self.settings.recovery_timeout = timeout;
        self
    }

    /// The failures that the run survives. One more stops it. The default is 3.
    pub fn failure_limit(mut self, failures: usize) -> Self {
        self.settings.failure_limit = failures;
        self
    }

    /// How often a batch is tried again after its gradient was refused, as not finite or as too
    /// large to apply, and what happens `then`. The default is 2, and [`OnRefusal::Stop`].
    pub fn refusal_retries(mut self, retries: u32, then: OnRefusal) -> Self {
        (self.settings.retries, self.settings.refusal) = (retries, then);
        self
    }

    /// The settings of the cluster in which each worker is a node, apart from the clock. By default
    /// a node fails when its leases expire.
    pub fn health(self, cluster: ClusterBuilder) -> Self {
        Self { health: Some(cluster), ..self }
    }

    /// How often a thread of the pod's calls [`Pod::sweep`]. With `None` there is no such thread,
    /// and you call it. The default is an eighth of the lease timeout, from 1 ms to 1 s.
    pub fn sweep_interval(self, interval: impl Into<Option<Duration>>) -> Self {
        Self { sweep_interval: interval.into(), ..self }
    }

    /// Gives each rank, from 0, a device for [one-off jobs](Pod::scheduler). The default is none.
    pub fn devices(self, devices: impl IntoIterator<Item = DeviceSpec>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// Checks everything, resumes if there is a checkpoint, and makes the pod.
    pub fn build(self) -> Result<Pod> {
        let Self { store, mut shards, settings, folder, health, sweep_interval, devices, .. } =
            self;
        let Self { tables, metadata, check_resume, hook, .. } = self;
        let Settings { mode, spares, recoveries, .. } = settings;
        mode.check()?;
        if let Preset::Stale(lead) = mode.0 {
            shards.rules.max_lead = Some(lead as u64);
        }
        let dealer = Arc::new(shards.dealer()?);
        let (rules, clock) = (dealer.rules, &dealer.clock);
        let room = MAX_WORKERS - rules.workers;
        require(spares <= room, "spares", spares, "at most 1024 with the workers")?;
        let rolls_back = recoveries.contains(&Recovery::Rollback);
        let expected = "`checkpoints` as well";
        require(!rolls_back || folder.is_some(), "recovery", Recovery::Rollback, expected)?;

        let mut health =
            health.unwrap_or(Cluster::builder().heartbeat_timeout(rules.lease_timeout));
        if let Some(interval) = sweep_interval {
            health = health.sweep_interval(interval);
        }
        let cluster = health.clock(clock.clone()).build()?;
        let devices = Devices::new(devices, clock)?;

        metadata.keys().try_for_each(|key| check_key(key))?;
        let cadence = hook.as_ref().map(|(every, _)| Cadence::new(*every, mode)).transpose()?;
        let state = Arc::new(RunState {
            tables: Tables::new(tables)?,
            figures: Figures::new(),
            metadata: Swap::new(metadata),
            pauses: cadence.map(|it| Pauses::new(it, dealer.clone(), &store.snapshot())),
            dealer: dealer.clone(),
            store,
        });

        // Open the folder after every other check, since a resume changes the store.
        let (control, check) = (Arc::new(Control::new()), check_resume.as_deref());
        let open = |folder| Saves::open(folder, state.clone(), control.clone(), check, rolls_back);
        let saves = folder.map(open).transpose()?;
        let (plan, ledger) = (&dealer.plan, state.store.snapshot().ledger().clone());
        plan.check(&ledger, &Progress::default())?;
        if let Some(reason) = state.why_nothing_trains() {
            control.warn(WarningKind::NothingToTrain, reason);
        }

        let shared = Arc::new(PodInner {
            process: Process::current(),
            mechanism: Mechanism::new(mode, &state),
            refusals: RefusalCounts::new(),
            unused: UnusedTensors::new(&state.store, plan.total),
            barriers: Barriers::new(),
            saved_at_end: 0.into(),
            settings,
            state,
            dealer,
            control,
            cluster,
            devices,
            saves,
        });
        let sweeper = sweep_interval.map(|interval| {
            let shared = shared.clone();
            Background::spawn("pod", move |control| {
                // Sweeps go on after a shutdown: `run` ends only when its hung workers have been
                // failed.
                while !control.stopping() {
                    let next = Deadline::after(interval);
                    recovery::sweep(&shared);
                    control.wait(next, || None::<()>);
                }
            })
        });
        let (sweeper, hook) = (sweeper.transpose()?.map(Arc::new), hook.map(|(_, hook)| hook));
        Ok(Pod { shared, hook, sweeper })
    }
}

impl fmt::Debug for PodBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PodBuilder")
            .field("store", &self.store)
            .field("shards", &self.shards)
            .field("settings", &self.settings)
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
