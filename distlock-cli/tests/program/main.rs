//! The program, run as a user would, on real servers.

mod descendants;
mod doctor;
mod inspect;
mod reused_ids;
mod rig;
mod run;
mod stop;
mod terminal;
mod worker;
