//! What a guarded job can and cannot do on the network, tried on the real kernel.

mod accounting;
mod addresses;
mod agreement;
mod budgets;
mod cases;
mod clients;
mod dns_allowed;
mod dns_refused;
mod explain;
mod hellos;
mod lab;
mod protocols;
