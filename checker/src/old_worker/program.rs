// This is not a module of the checker. `mod.rs` puts the modules of today's worker before it, and
// builds the result against the first release.

#[derive(clap::Parser)]
enum Command {
    Worker(worker::Options),
}

fn main() -> anyhow::Result<()> {
    let Command::Worker(options) = clap::Parser::parse();
    worker::run(options)
}

/// Replaces `../newer_api.rs`. The worker calls none of these functions.
mod newer_api {
    use distlock::{Error, Guard, Lease, LockRequest, LockerBuilder};

    pub const IS_AVAILABLE: bool = false;

    pub fn without_awaiting_releases(_: LockerBuilder) -> LockerBuilder {
        unreachable!("the first release always awaits a release")
    }

    pub fn keep(_: &Lease) -> Guard {
        unreachable!("the first release cannot keep a lease")
    }

    pub fn run_blocking<T>(_: LockRequest, _: impl FnOnce(Lease) -> T) -> Result<T, Error> {
        unreachable!("the first release has no blocking calls")
    }

    pub async fn run_detached<Fut>(
        _: LockRequest,
        _: impl FnOnce(Lease) -> Fut,
    ) -> Result<(), Error> {
        unreachable!("the first release has no detached calls")
    }
}
