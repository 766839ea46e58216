//! The one error type: an errno for programs and a message for people.

use std::sync::Arc;
use std::{fmt, io};

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an operation failed.
#[derive(Clone, Debug)]
pub struct Error {
    errno: i32,
    message: Option<Arc<str>>,
}

impl Error {
    pub(crate) fn new(errno: i32, message: impl Into<Arc<str>>) -> Self {
        Self { errno, message: Some(message.into()) }
    }

    /// An everyday refusal that its errno explains in full.
    pub(crate) const fn code(errno: i32) -> Self {
        Self { errno, message: None }
    }

    pub(crate) fn invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(libc::EINVAL, message)
    }

    /// Stored bytes are not what was written.
    pub(crate) fn damage(message: impl Into<Arc<str>>) -> Self {
        Self::new(libc::EIO, message)
    }

    /// Puts `subject` in front of the message.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self::new(self.errno, format!("{subject}: {self}"))
    }

    pub(crate) fn with_errno(self, errno: i32) -> Self {
        Self { errno, ..self }
    }

    /// Marks damage as the reason why a volume does not open.
    pub(crate) fn unopenable(self) -> Self {
        if self.errno == libc::EIO { self.with_errno(libc::EUCLEAN) } else { self }
    }

    /// The error number that a system call would have returned.
    pub fn errno(&self) -> i32 {
        self.errno
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) => formatter.write_str(message),
            None => io::Error::from_raw_os_error(self.errno).fmt(formatter),
        }
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(error.raw_os_error().unwrap_or(libc::EIO), error.to_string())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let plain = io::Error::from_raw_os_error(error.errno);
        if error.message.is_some() { io::Error::new(plain.kind(), error) } else { plain }
    }
}
