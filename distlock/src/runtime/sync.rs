//! The mutex of the state that the model check explores. In unit tests it is shuttle's mutex, at
//! which the scheduler may switch threads.

#[cfg(not(test))]
pub(crate) use parking_lot::Mutex;

#[cfg(test)]
#[derive(Default)]
pub(crate) struct Mutex<T>(shuttle::sync::Mutex<T>);

#[cfg(test)]
impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> shuttle::sync::MutexGuard<'_, T> {
        self.0
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}
