//! Every operation that is called wait-free or lock-free ends while another thread is frozen at a
//! random point inside the same structure.

#![cfg(target_os = "linux")]

mod cluster;
mod collective;
mod freezer;
mod harness;
mod monitor;
mod params;
mod pod;
#[cfg(feature = "publish")]
mod publish;
mod scheduler;
mod table;
