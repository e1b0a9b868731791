//! What happens when things go wrong: links, servers, processes and the caller's input.

mod bad_input;
mod classic_mistakes;
mod exits;
mod footprint;
mod foreign_holders;
mod global;
mod kinds;
mod logs;
mod lost_messages;
mod min_holds;
mod outages;
mod processes;
mod refusing_servers;
mod renewal;
mod responses;
mod rig;
mod runtimes;
mod user_code;
mod wake_ups;
mod worker;
