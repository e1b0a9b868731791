//! Runs the examples as a user would: as programs, over HTTP, on a real Redis.

mod cache_refill;
mod coupon_service;
mod fixture;
mod flash_sale;
mod leader;
mod short_programs;
