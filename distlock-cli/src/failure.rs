//! The program's errors, and the exit code of each.

use distlock::ErrorKind;

/// Exit codes. Those from 69 to 78 come from sysexits.h, and the others from the shell.
pub mod code {
    pub const USAGE: u8 = 2;
    pub const UNAVAILABLE: u8 = 69;
    pub const SYSTEM: u8 = 71;
    pub const BUSY: u8 = 75;
    pub const LOST: u8 = 76;
    pub const CONFIG: u8 = 78;
    pub const NOT_EXECUTABLE: u8 = 126;
    pub const NOT_FOUND: u8 = 127;
}

/// An error that ends the program. `main` prints the message and exits with the code.
pub struct Failure {
    pub code: u8,
    pub message: String,
}

impl Failure {
    pub fn new(code: u8, message: impl ToString) -> Self {
        let message = message.to_string();
        Self { code, message }
    }
}

impl From<distlock::Error> for Failure {
    fn from(error: distlock::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Busy => code::BUSY,
            ErrorKind::Lost => code::LOST,
            ErrorKind::Unavailable => code::UNAVAILABLE,
            ErrorKind::Invalid => code::USAGE,
            _ => code::CONFIG,
        };
        Self::new(code, error)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(code::SYSTEM, error)
    }
}
