//! Secrets and rows stay where they belong, and commands do no harm by accident.
