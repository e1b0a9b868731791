//! Runs the `distlock` program as a user would, against real servers.

mod descendants;
mod doctor;
mod doctor_file;
mod etcd;
mod fixture;
mod inspect;
mod lease_table;
mod reused_ids;
mod run;
mod stop_signals;
mod terminal;
mod worker;
