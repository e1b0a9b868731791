//! The list of cases, and the macros that make a test of each for a backend.
//!
//! A case that is missing from the list is reported as dead code.

/// `suite!(name, deployment, [groups])` runs `core` and those groups in a module `name`.
macro_rules! suite {
    ($name:ident, $start:expr, [$($group:ident),* $(,)?]) => {
        mod $name {
            fn start() -> impl crate::deployments::Deployment {
                use super::*;
                $start
            }

            group!(core);
            $(group!($group);)*
        }
    };
}

macro_rules! cases {
    ($module:ident: [$($case:ident,)*]) => {
        mod $module {
            use super::start;
            $(case!($module::$case);)*
        }
    };
}

macro_rules! case {
    ($module:ident::$case:ident) => {
        #[test]
        fn $case() {
            crate::fixture::Fixture::run(start(), crate::$module::$case);
        }
    };
}

macro_rules! group {
    // The library decides these before it calls the backend, or without calling it. All that they
    // need from a store is an acquire and a release, which other groups test on every backend.
    (any_backend) => {
        cases!(release: [
            an_early_error_releases_before_the_call_returns,
        ]);
        cases!(leases: [
            lost_resolves_on_release_and_not_before,
        ]);
        cases!(reentry: [
            a_call_re_enters_through_another_keys_body,
            siblings_exclude_each_other_inside_an_outer_holder,
            a_future_beside_the_body_in_the_same_task_does_not_re_enter,
            a_spawned_task_does_not_re_enter,
            holding_a_guard_does_not_allow_re_entry,
            a_guard_acquired_inside_a_body_re_enters,
            a_re_entered_guard_that_escapes_never_overlaps_the_next_holder,
            re_entry_ends_with_the_body,
        ]);
        cases!(fencing: [
            a_released_lease_gets_no_number,
        ]);
        cases!(keys: [
            an_empty_or_oversized_key_is_invalid,
        ]);
        cases!(shared: [
            shared_re_enters_inside_exclusive_and_keeps_the_writer,
            exclusive_inside_shared_names_the_deadlock,
        ]);
        cases!(blocking: [
            a_call_that_blocks_a_worker_lets_the_task_ahead_of_it_run,
            a_release_in_a_thread_local_destructor_does_not_panic,
            a_nested_call_re_enters_on_its_own_thread_only,
            blocking_and_async_calls_re_enter_each_other,
            a_task_that_has_used_up_its_budget_can_block,
            a_body_that_outlives_its_lease_sees_that_and_returns_its_value,
        ]);
        cases!(keep: [
            a_lease_that_has_ended_cannot_be_kept,
            a_kept_re_entry_holds_the_key_and_keeps_other_nested_calls_out,
        ]);
        cases!(drain: [
            a_waiter_with_some_of_its_keys_is_refused_and_frees_them,
            it_counts_the_keys_that_are_still_held_at_the_limit,
            it_waits_for_a_blocking_body_whose_lease_is_lost,
            a_body_under_another_locker_is_a_new_call,
        ]);
        cases!(shutdown: [
            every_clone_refuses_locks_after_shutdown,
        ]);
    };
    // These depend only on the clock that times the lease. `memory://` uses tokio's clock, and every
    // other backend uses the system's, so they run once on each clock.
    (deadlines) => {
        case!(leases::a_body_told_to_finish_outlives_its_lease);
        case!(leases::a_body_is_not_polled_past_its_deadline);
        case!(leases::a_body_that_finishes_late_still_has_its_value_returned);
        case!(reentry::losing_the_outer_lease_cancels_the_nested_body);
    };
    // Every backend runs these.
    (core) => {
        cases!(exclusion: [
            run_holds_the_lock_for_the_body_and_returns_its_value,
            a_held_lock_is_busy_and_the_body_does_not_run,
            other_keys_stay_free,
            exactly_one_of_many_single_tries_wins,
            contending_tasks_lose_no_update,
            contending_tasks_lose_no_update_without_local_handoff,
        ]);
        cases!(release: [
            a_panic_releases,
            an_abort_releases,
            a_timeout_releases,
            dropping_a_guard_releases,
            a_guard_outlives_its_runtime_and_releases_outside_any,
            dropping_the_runtime_releases,
            a_guard_dropped_just_before_its_runtime_releases,
            a_call_dropped_after_any_number_of_polls_releases,
            a_cancelled_bodys_locals_are_dropped_under_the_lock,
            the_check_for_leftovers_sees_a_held_lock,
            a_kept_lease_does_not_keep_the_lock,
            thousands_of_calls_aborted_at_random_leave_nothing,
            calls_that_do_not_await_their_release_exclude_each_other_and_leave_nothing,
        ]);
        cases!(waiting: [
            a_waiter_gets_the_lock_once_it_is_released,
            wait_does_not_end_early_even_with_a_shorter_ttl,
            tasks_of_one_process_are_served_in_order,
            a_waiter_that_gave_up_leaves_nothing,
            the_next_waiter_replaces_a_dropped_head_waiter,
            a_waiter_dropped_during_a_hand_off_frees_the_lock,
        ]);
        cases!(unpolled: [
            a_lease_that_was_handed_off_to_it_is_released,
            it_leaves_the_wait_queue_and_fails_when_it_is_polled_again,
            it_releases_the_first_of_its_keys,
            a_single_try_on_a_blocked_runtime_still_gets_a_free_lock,
        ]);
        cases!(leases: [
            a_lock_is_kept_past_its_ttl_while_its_holder_lives,
            max_hold_cancels_the_body,
            max_hold_frees_the_lock_of_a_guard_that_is_kept,
            a_waiter_does_not_inherit_the_holders_max_hold,
            a_waiter_does_not_inherit_the_holders_shorter_ttl,
            time_left_is_within_the_limits_and_zero_after_the_release,
        ]);
        cases!(reentry: [
            a_nested_call_re_enters_and_leaves_the_outer_hold,
            siblings_exclude_each_other,
            a_caller_that_waits_for_its_own_guard_is_told_why,
        ]);
        cases!(fencing: [
            numbers_rise_from_holder_to_holder_and_fit_an_i64,
            the_successor_of_a_lost_lease_gets_a_higher_number,
        ]);
        cases!(keys: [
            awkward_keys_are_all_different_locks,
            random_keys_are_all_different_locks,
            the_longest_keys_differ_by_their_last_byte,
        ]);
        cases!(status: [
            a_free_lock_has_no_status,
            status_names_the_holder,
            an_exclusive_lock_lists_its_holder_and_not_its_waiter,
            status_counts_each_waiting_task_once,
        ]);
        cases!(several_keys: [
            all_keys_are_held_and_each_is_fenced,
            one_busy_key_leaves_the_others_free,
            no_order_of_keys_deadlocks,
            a_call_holds_no_later_key_while_it_waits,
            calls_with_many_keys_in_common_do_not_deadlock,
            a_nested_call_re_enters_the_keys_that_it_shares,
            computed_keys_are_held_together_and_a_false_condition_holds_none,
        ]);
        cases!(blocking: [
            callers_in_every_context_exclude_each_other,
            the_lock_is_renewed_while_the_body_blocks_its_runtime,
            a_panic_releases,
        ]);
        cases!(detach: [
            the_body_keeps_the_lock_to_its_end_when_its_caller_is_dropped,
            a_caller_that_is_dropped_while_it_waits_starts_nothing,
        ]);
        cases!(keep: [
            the_key_is_held_until_the_last_guard_is_gone,
        ]);
        cases!(drain: [
            running_bodies_finish_while_new_calls_are_refused_and_no_key_is_left,
        ]);
    };
    (separate_lockers) => {
        cases!(separate_lockers: [
            another_locker_does_not_re_enter,
            lockers_share_locks_only_under_the_same_prefix,
            shutdown_finishes_pending_releases,
            a_guard_outlives_its_locker,
        ]);
    };
    (expiry) => {
        cases!(expiry: [
            status_shows_the_time_left_of_the_requested_ttl,
            a_lock_that_was_waited_for_gets_the_waiters_own_ttl,
        ]);
    };
    (fairness) => {
        cases!(fairness: [
            processes_are_served_in_order,
            a_releaser_cannot_acquire_again_ahead_of_a_waiter,
            a_busy_process_does_not_starve_another,
        ]);
    };
    (held_for) => {
        case!(status::held_for_counts_up_from_the_grant);
    };
    (admin) => {
        cases!(admin: [
            list_shows_each_held_key_once_and_in_order,
            list_treats_its_argument_as_plain_text,
            force_release_serves_the_waiter_and_tells_the_holder,
            a_lease_that_has_lost_any_of_its_keys_gets_no_fencing_number,
        ]);
    };
    (shared) => {
        case!(status::every_reader_is_listed);
        cases!(shared: [
            readers_hold_together_and_never_beside_a_writer,
            contending_readers_and_writers_never_overlap,
            queued_readers_enter_together_but_not_past_a_writer,
            shared_re_enters_inside_shared_while_a_writer_waits,
            one_readers_loss_leaves_the_others,
            a_writer_that_waits_for_its_own_read_guard_is_told_why,
        ]);
    };
    (shared_fairness) => {
        cases!(shared_fairness: [
            a_stream_of_readers_does_not_starve_a_writer,
            a_stream_of_writers_does_not_starve_a_reader,
        ]);
    };
    (shared_admin) => {
        case!(status::list_and_force_release_show_every_reader);
    };
    (permits) => {
        case!(status::every_permit_is_listed);
        cases!(permits: [
            every_permit_is_given_out_and_no_more,
            contending_tasks_never_exceed_the_permits,
            the_free_permits_go_to_the_tasks_that_came_first,
            a_caller_with_another_number_waits_until_the_key_is_free,
            a_nested_call_uses_its_callers_permit,
        ]);
    };
    (min_hold) => {
        group!(min_hold_without_list);
        case!(status::list_shows_a_key_that_is_kept_for_min_hold_as_released);
    };
    (min_hold_without_list) => {
        case!(status::a_key_that_is_kept_for_min_hold_is_shown_as_released);
        cases!(min_hold: [
            a_quick_job_that_every_process_starts_runs_once,
            the_lease_is_not_handed_off_to_a_waiting_task,
            the_key_comes_free_after_min_hold_and_not_before,
            a_nested_min_hold_keeps_the_callers_key,
            with_release_on_err_a_failure_frees_the_key_and_a_success_keeps_it,
        ]);
    };
    (no_shared) => {
        case!(unsupported::shared_is_refused);
    };
    (no_permits) => {
        case!(unsupported::permits_are_refused);
    };
    (no_admin) => {
        case!(unsupported::list_and_force_release_are_refused);
    };
    (all_options) => {
        group!(shared);
        group!(shared_fairness);
        group!(shared_admin);
        group!(permits);
        group!(min_hold);
        case!(status::a_key_with_several_holders_is_released_once_all_have_ended);
    };
    // A store with a server that supports everything: Redis with scripts and distlock's own layout of
    // keys, a lease table, and etcd.
    (full) => {
        group!(separate_lockers);
        group!(expiry);
        group!(fairness);
        group!(all_options);
        group!(held_for);
        group!(admin);
        case!(fairness::a_lock_handed_off_to_another_process_gets_that_waiters_ttl);
    };
    // Redis behind a proxy that has neither pub/sub nor `SCAN`.
    (sharding_proxy) => {
        group!(separate_lockers);
        group!(expiry);
        group!(shared);
        group!(shared_fairness);
        group!(permits);
        group!(min_hold_without_list);
        group!(held_for);
        case!(fairness::a_busy_process_does_not_starve_another);
        case!(admin::force_release_serves_the_waiter_and_tells_the_holder);
    };
    // Redis without scripts, or with Redisson's layout.
    (exclusive_only_redis) => {
        group!(separate_lockers);
        group!(expiry);
        group!(min_hold);
        group!(admin);
        group!(no_shared);
        group!(no_permits);
    };
    // A store whose locks belong to a session, and end with it.
    (session_store) => {
        group!(separate_lockers);
        group!(fairness);
        case!(unsupported::min_hold_is_refused);
    };
}
