//! One-off jobs, which workers run on their devices between batches.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::control::Control;
use super::member::{Excuse, Member, Phase};
use super::warning::WarningKind;
use crate::clock::Clock;
use crate::error::{BoxError, Error, Result};
use crate::scheduler::{Assignment, Device, DeviceSpec, DeviceStatus, Fleet, Scheduler};
use crate::shards::Dealer;

type TaskFn = dyn Fn(&Attempt<'_>) -> Result<(), BoxError> + Send + Sync;

/// The payload of a job for a pod's [scheduler](super::Pod::scheduler).
///
/// ```
/// use paceline::params::Store;
/// use paceline::pod::{Pod, Task};
/// use paceline::scheduler::{DeviceSpec, Job, JobStatus};
/// use paceline::shards::Shards;
///
/// let store = Store::builder().tensor("w", [], [0.0]).build()?;
/// let pod = Pod::builder(&store, Shards::builder(10)).devices([DeviceSpec::new()]).build()?;
/// let task = Task::new(|attempt| Ok(println!("warming up {}", attempt.device().name())));
/// let ticket = pod.scheduler().submit(Job::new(task))?;
///
/// let _lease = pod.join(0)?.take()?;
/// assert_eq!(ticket.status(), JobStatus::Finished);
/// # Ok::<(), paceline::Error>(())
/// ```
pub struct Task(Box<TaskFn>);

impl Task {
    /// A task that calls `work` on the thread of the device's worker. If that fails or panics, the
    /// scheduler tries it again and the pod adds a [warning](super::Pod::warnings).
    pub fn new(
        work: impl Fn(&Attempt<'_>) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self(Box::new(work))
    }
}

impl fmt::Debug for Task {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Task")
    }
}

/// One attempt at a [`Task`].
#[derive(Debug)]
pub struct Attempt<'a>(&'a Assignment<Task>);

impl Attempt<'_> {
    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        self.0.device()
    }

    /// Whether it [still counts](Assignment::is_wanted). A long task can stop once it does not.
    pub fn is_wanted(&self) -> bool {
        self.0.is_wanted()
    }
}

pub(super) struct Devices {
    pub(super) scheduler: Scheduler<Task>,
    by_rank: Vec<Device>,
}

impl Devices {
    /// Each is offline until its worker joins.
    pub(super) fn new(specs: Vec<DeviceSpec>, clock: &Clock) -> Result<Self> {
        let fleet = Fleet::builder().clock(clock.clone()).build()?;
        let register = |(rank, spec)| {
            let device = fleet.register(&format!("worker-{rank}"), spec)?;
            device.set_status(DeviceStatus::Offline).map(|()| device)
        };
        let by_rank = specs.into_iter().enumerate().map(register).collect::<Result<_>>()?;
        Ok(Self { scheduler: Scheduler::new(&fleet), by_rank })
    }

    pub(super) fn set_status(&self, rank: usize, status: DeviceStatus) {
        // The status is refused only if the device has been removed from the fleet.
        let _ = self.by_rank.get(rank).map(|device| device.set_status(status));
    }

    /// Runs the jobs that wait for a worker's device. Jobs that come meanwhile wait for the next
    /// call, so that a stream of them cannot stop the training.
    #[inline]
    pub(super) fn run_jobs(&self, member: &Member, dealer: &Dealer, control: &Control) {
        if let Some(device) = self.by_rank.get(member.place.rank) {
            self.run_jobs_on(device, member, dealer, control);
        }
    }

    fn run_jobs_on(&self, device: &Device, member: &Member, dealer: &Dealer, control: &Control) {
        let (scheduler, mut left) = (&self.scheduler, None);
        while left != Some(0)
            && let Some(mut assignment) = scheduler.try_take_on(device)
        {
            left = Some(left.map_or_else(|| scheduler.stats().waiting, |left| left - 1));
            assignment.start();
            let job = assignment.job();
            let patience = job.timeout.unwrap_or_default().max(dealer.rules.take_timeout);
            let excuse = Excuse::JobUntil(dealer.clock.now() + patience);
            let result = member.aside((Phase::Job, excuse), &dealer.clock, || {
                catch_unwind(AssertUnwindSafe(|| job.payload().0(&Attempt(&assignment))))
            });
            match result.unwrap_or_else(|panic| Err(Error::panicked(&*panic).into())) {
                Ok(()) => _ = assignment.finish(),
                Err(error) => {
                    let (id, device) = (assignment.id(), device.name());
                    control.warn(WarningKind::Job, format!("job {id} failed on {device}: {error}"));
                    assignment.fail();
                }
            }
        }
    }
}
