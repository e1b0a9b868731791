//! The lease table on PostgreSQL and MySQL.
