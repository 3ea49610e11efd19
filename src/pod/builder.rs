//! A pod's settings.

use std::sync::Arc;
use std::time::Duration;

use super::crew::Crew;
use super::failure::{FailureKind, Recovery};
use super::jobs::Devices;
use super::mode::{Mode, Preset};
use super::refusal::OnRefusal;
use super::saves::Saves;
use super::steps::Steps;
use super::{Pod, Shared};
use crate::checkpoint::Folder;
use crate::cluster::{Cluster, ClusterBuilder};
use crate::collective::Barriers;
use crate::error::{Result, require};
use crate::params::Store;
use crate::scheduler::DeviceSpec;
use crate::shards::{MAX_WORKERS, Progress, ShardsBuilder};
use crate::sync::{AtomicU64, Background, Deadline, Signal, Swap};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) mode: Mode,
    pub(super) spares: usize,
    /// By `FailureKind`.
    pub(super) recoveries: [Recovery; 5],
    pub(super) recovery_timeout: Duration,
    pub(super) failure_limit: usize,
    pub(super) retries: u32,
    pub(super) refusal: OnRefusal,
}

/// The settings of a [`Pod`]. Its workers, epochs, lease timeout and clock are those of its shards.
#[derive(Clone, Debug)]
#[must_use]
pub struct PodBuilder {
    store: Store,
    shards: ShardsBuilder,
    settings: Settings,
    folder: Option<Folder>,
    health: Option<ClusterBuilder>,
    sweep_interval: Option<Duration>,
    devices: Vec<DeviceSpec>,
}

impl PodBuilder {
    pub(super) fn new(store: Store, shards: ShardsBuilder) -> Self {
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
        let (folder, health, devices) = (None, None, Vec::new());
        Self { store, shards, settings, folder, health, sweep_interval, devices }
    }

    /// How gradients reach the store. The default is [`Mode::asynchronous`].
    pub fn mode(mut self, mode: Mode) -> Self {
        self.settings.mode = mode;
        self
    }

    /// Resumes from the newest intact checkpoint in `folder`, if there is one, and saves there: as
    /// often as the folder says, at shutdown, and when the run stops with an error.
    ///
    /// The store takes the saved weights, optimizer state and ledger, and keeps its own settings.
    pub fn checkpoints(self, folder: impl Into<Option<Folder>>) -> Self {
        Self { folder: folder.into(), ..self }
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
        let Self { store, mut shards, settings, folder, health, sweep_interval, devices } = self;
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

        // Last of what can be refused, since it changes the store.
        let mut crew = Crew::default();
        let open = |folder| Saves::open(folder, &store, &dealer, rolls_back, &mut crew);
        let saves = folder.map(open).transpose()?;
        dealer.plan.check(store.snapshot().ledger(), &Progress::default())?;

        let shared = Arc::new(Shared {
            steps: Steps::new(mode, &store, &dealer),
            stage: AtomicU64::new(0),
            crew: Swap::new(crew),
            crew_changed: Signal::new(),
            refusals: Swap::new(Default::default()),
            barriers: Barriers::new(),
            settings,
            store,
            dealer,
            cluster,
            devices,
            saves,
        });
        let sweeper = sweep_interval.map(|interval| {
            let shared = shared.clone();
            Background::spawn("pod", move |control| {
                // Also after a shutdown: `run` ends only when its hung workers have been failed.
                while !control.stopping() {
                    let next = Deadline::after(interval);
                    shared.sweep();
                    control.wait(next, || None::<()>);
                }
            })
        });
        Ok(Pod { _sweeper: sweeper.transpose()?.map(Arc::new), shared })
    }
}

const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
