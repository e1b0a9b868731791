//! How distlock behaves when the network, a server or a process fails, or the input is wrong.

mod bad_input;
mod busy_servers;
mod classic_mistakes;
mod exits;
mod fixture;
mod foreign_holders;
mod global;
mod hand_offs;
mod kept_turns;
mod kinds;
mod logs;
mod long_queues;
mod lost_messages;
mod max_holds;
mod min_holds;
mod outages;
mod processes;
mod renewal;
mod resource_use;
mod round_trips;
mod runtimes;
mod service;
mod unawaited_releases;
mod user_code;
mod worker;
