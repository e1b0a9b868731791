//! The program, run as a user would, on real servers.

mod doctor;
mod inspect;
mod rig;
mod run;
mod terminal;
