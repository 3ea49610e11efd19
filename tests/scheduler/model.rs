//! Random operations against a plain, single-threaded model.

use std::cmp::Reverse;

use paceline::Priority;
use paceline::scheduler::JobStatus::{self, *};
use paceline::scheduler::{DeviceSpec, DeviceStatus, Fleet, Job, Policy, Scheduler};

use crate::simulation::presets;
use crate::{fleet_of, ms};

const MEMORY: [u64; 3] = [4, 6, 10];
const MAX_JOBS: usize = 3;
const CAPACITY: usize = 20;
const RETRIES: u32 = 2;
const TIMEOUT: u64 = 1_000;

struct Task {
    status: JobStatus,
    priority: Priority,
    bytes: u64,
    deadline: u64,
    retries: u32,
    /// When it last began to wait.
    turn: u64,
}

/// An assignment that has not been let go.
#[derive(Clone, Copy)]
struct Hold {
    task: usize,
    device: usize,
    retries: u32,
}

#[derive(Default)]
struct Model {
    tasks: Vec<Task>,
    holds: Vec<Hold>,
    down: [bool; 3],
    turns: u64,
}

impl Model {
    fn load(&self, device: usize) -> (usize, u64) {
        let holds = || self.holds.iter().filter(|hold| hold.device == device);
        (holds().count(), holds().map(|hold| self.tasks[hold.task].bytes).sum())
    }

    fn has_room(&self, device: usize, task: &Task) -> bool {
        let (jobs, bytes) = self.load(device);
        !self.down[device] && jobs < MAX_JOBS && bytes + task.bytes <= MEMORY[device]
    }

    fn next(&self) -> Option<usize> {
        let ready = |it: &Task| it.status == Waiting && (0..3).any(|at| self.has_room(at, it));
        let rank = |it: &Task| ((it.retries == 0).then_some(Reverse(it.priority)), it.turn);
        let tasks = self.tasks.iter().enumerate().filter(|(_, task)| ready(task));
        tasks.min_by_key(|(_, task)| rank(task)).map(|(index, _)| index)
    }

    fn counts(&self, hold: Hold) -> bool {
        let task = &self.tasks[hold.task];
        task.status == Running && task.retries == hold.retries
    }

    fn take_back(&mut self, hold: Hold) {
        if self.counts(hold) {
            let (turn, task) = (self.turn(), &mut self.tasks[hold.task]);
            task.status = if task.retries == RETRIES { Failed } else { Waiting };
            (task.retries, task.turn) = (task.retries + 1, turn);
        }
    }

    fn turn(&mut self) -> u64 {
        self.turns += 1;
        self.turns
    }
}

fn run(seed: u64, policy: Policy) {
    let mut random = fastrand::Rng::with_seed(seed);
    let specs = MEMORY.map(|bytes| DeviceSpec::new().memory_bytes(bytes).max_jobs(MAX_JOBS as u32));
    let (time, fleet, devices) =
        fleet_of(Fleet::builder().policy(policy).rest(u32::MAX, ms(1)), specs);
    let builder = Scheduler::builder(&fleet).capacity(CAPACITY).retries(RETRIES).patience(u64::MAX);
    let scheduler = builder.timeout(ms(TIMEOUT)).build().unwrap();
    let (mut model, mut now) = (Model::default(), 0);
    let (mut tickets, mut assignments) = (Vec::new(), Vec::new());

    for _ in 0..2_000 {
        match random.u8(..14) {
            0..4 => {
                use Priority::*;
                let (bytes, priority) = (random.u64(..12), [Low, Normal, High][random.usize(..3)]);
                let ticket = scheduler.submit(Job::new(()).memory_bytes(bytes).priority(priority));
                let open = model.tasks.iter().filter(|task| !task.status.is_final()).count();
                assert_eq!(ticket.is_ok(), bytes <= 10 && open < CAPACITY);
                if let Ok(ticket) = ticket {
                    let (deadline, turn) = (now + TIMEOUT, model.turn());
                    let task =
                        Task { status: Waiting, priority, bytes, deadline, retries: 0, turn };
                    model.tasks.push(task);
                    tickets.push(ticket);
                }
            }
            4..8 => {
                let assignment = scheduler.try_take();
                assert_eq!(assignment.as_ref().map(|it| it.id() as usize), model.next());
                if let Some(assignment) = assignment {
                    let (task, retries) = (assignment.id() as usize, assignment.retries());
                    let device = devices.iter().position(|it| it == assignment.device()).unwrap();
                    assert!(model.has_room(device, &model.tasks[task]));
                    model.tasks[task].status = Running;
                    model.holds.push(Hold { task, device, retries });
                    assignments.push(assignment);
                }
            }
            8..11 if !assignments.is_empty() => {
                let index = random.usize(..assignments.len());
                let (assignment, hold) = (assignments.remove(index), model.holds.remove(index));
                if random.bool() {
                    assignment.fail();
                    model.take_back(hold);
                } else if assignment.finish() {
                    assert!(model.counts(hold));
                    model.tasks[hold.task].status = Finished;
                }
            }
            11 if !tickets.is_empty() => {
                let index = tickets.len() - 1 - random.usize(..tickets.len().min(CAPACITY));
                assert_eq!(tickets[index].cancel(), !model.tasks[index].status.is_final());
                if !model.tasks[index].status.is_final() {
                    model.tasks[index].status = Cancelled;
                }
            }
            12 => {
                let (device, down) = (random.usize(..3), random.u8(..4) == 0);
                let status = if down { DeviceStatus::Offline } else { DeviceStatus::Idle };
                devices[device].set_status(status).unwrap();
                scheduler.sweep();
                model.down[device] = down;
                let mut lost = model.holds.clone();
                lost.retain(|hold| model.down[hold.device]);
                lost.sort_by_key(|hold| hold.task);
                lost.into_iter().for_each(|hold| model.take_back(hold));
            }
            _ => {
                let millis = random.u64(..200);
                time.advance(ms(millis));
                now += millis;
                let late = |task: &&mut Task| now > task.deadline && !task.status.is_final();
                model.tasks.iter_mut().filter(late).for_each(|task| task.status = TimedOut);
            }
        }
        assert!(tickets.iter().zip(&model.tasks).all(|(it, task)| it.status() == task.status));
        for (index, device) in devices.iter().enumerate() {
            assert_eq!((device.jobs(), device.reserved_bytes()), model.load(index));
        }
    }
    let it = scheduler.stats();
    let counted = [it.waiting as u64, it.running as u64, it.finished, it.failed, it.timed_out];
    let count = |status| model.tasks.iter().filter(|task| task.status == status).count() as u64;
    assert_eq!(counted, [Waiting, Running, Finished, Failed, TimedOut].map(count));
}

#[test]
fn random_operations_match_the_model_under_every_policy() {
    for (seed, policy) in (0..14).zip(presets().into_iter().cycle()) {
        run(seed, policy);
    }
}
