/* The line of shm/lock/wait_line.cc as lock_wait.cc uses it, with a step for each access to shared memory and each
 * call to a futex. WAITERS draw the numbers from FIRST on. Whenever a waiter is awake it may leave, which covers all
 * that a lock, a timeout or an interruption can make it do. With LOCK it leaves once it has a lock instead, and becomes
 * urgent at any look. A newcomer then takes that lock whenever the line lets it.
 *
 * Up to DEATHS waiters die, before any step. To the line, one that is stopped for good is as dead. One that is stopped
 * for a while is only slow, as any process here may be, except that its sleep ends uncalled and that the heartbeat
 * falls silent. Up to STOPS times, that happens at any moment.
 *
 * Otherwise sleeps time out only when all are asleep, which is a *stall*. The model checks that:
 *  - there are no more stalls than deaths. So without a death no call is lost, and with one nobody is left behind;
 *  - once the oldest waiter is urgent, nobody gets the lock twice before it, unless a silence costs it the seat.
 *
 * No two numbers here share a group. In the code those that are 32 apart do, so a waiter that has fallen that far
 * behind the seat can lose a call. Also left out are places in several lines, the hint about a hog, since any
 * waiter here may nap, and the last attempt before a timeout, which may take a free lock out of turn.
 */
#define BLOCK 2
#define NEWCOMER WAITERS
#define NOBODY 255

#define URGENT 1
#define NUMBER(s) ((s) >> 1)
#define OURS (number << 1)
#define IS_OLDER(s) ((s) != 0 && NUMBER(s) < number)
#define IS_NEAR (number / BLOCK == NUMBER(seen) / BLOCK)
#define FORGET number = 0; seen = 0; found = 0

/* What a waiter sleeps in: a group of the seat, one of `arrivals`, or the signal. */
#ifdef BUG_BLOCKS_SHARE_GROUPS
#define GROUP_OF_ONE(n) (1 << ((n) % BLOCK))
#else
#define GROUP_OF_ONE(n) (1 << ((n) % 8))
#endif
#define GROUP_OF_BLOCK(n) (256 << ((n) / BLOCK % 4))
#define NEAR 255
#define FAR (15 << 8)
#define SIGNAL (1 << 12)
#define NAP (1 << 13) /* It ends within the millisecond, and is meant to. */

/* While no heartbeat falls silent, a read of the seat and the CAS after it act as one step. That makes room for a
 * fourth waiter. */
#if DEATHS + STOPS == 0
#define ONE_STEP_IF_ALL_LIVE atomic
#else
#define ONE_STEP_IF_ALL_LIVE
#endif

byte holder = NOBODY;
byte seat;
byte arrivals = FIRST;
bool heartbeat;

short asleep[WAITERS];
bool alive[WAITERS + 1] = true;
byte drawn; /* The waiters are alike, so they may as well arrive in order. */

/* These only watch. */
byte in_line;
byte urgent_waiter = NOBODY;
byte overtakers;
bool was_silent;

/* No value of these outlasts a step. */
hidden byte each, woken;

inline wake(groups) {
  d_step {
    woken = 0;
    for (each : 0 .. WAITERS - 1) {
      woken = woken + ((asleep[each] & (groups)) != 0);
      asleep[each] = (asleep[each] & (groups) -> 0 : asleep[each])
    };
    skip
  }
}

inline take() {
  holder = me;
  assert(!(overtakers & 1 << me));
  overtakers = (urgent_waiter == NOBODY -> 0 : overtakers | 1 << me)
}

inline release() {
  holder = NOBODY;
  atomic { wake(SIGNAL) }
}

inline step_out() {
  in_line = in_line & ~(1 << me);
  overtakers = (urgent_waiter == me -> 0 : overtakers);
  urgent_waiter = (urgent_waiter == me -> NOBODY : urgent_waiter)
}

inline use_up_a_number() {
#ifdef BUG_NO_NUMBER_USED_UP
  skip
#else
  arrivals++
#endif
}

#ifdef BUG_NO_HEARTBEAT
#define KEEPS_SEAT(s) IS_OLDER(s)
#else
#define KEEPS_SEAT(s) (IS_OLDER(s) && heartbeat)
#endif

/* Leaves in `seen` the seat of an older waiter, or ours. `found` is the seat as just read. */
inline advance() {
  do
  :: atomic { KEEPS_SEAT(found) -> seen = found; found = 0; break }
  :: atomic {
       !KEEPS_SEAT(found) ->
       heartbeat = true;
       if
       :: seen != (OURS | URGENT) -> seen = OURS
#ifdef LOCK
       :: seen = OURS | URGENT
#endif
       fi
     };
     if
     :: atomic { found == seen -> found = 0; break }
     :: atomic { found != seen && seat != found -> found = seat }
     :: atomic {
          found != seen && seat == found ->
          seat = seen;
          if
          :: was_silent && IS_OLDER(found) -> urgent_waiter = NOBODY; overtakers = 0
          :: else
          fi;
          urgent_waiter = ((seat & URGENT) && in_line % (1 << me) == 0 -> me : urgent_waiter);
          if
          :: !IS_OLDER(found) -> found = 0; break
          :: else -> found = 0
          fi
        };
        atomic { wake(NEAR) };
        use_up_a_number();
        atomic { wake(FAR); break }
     fi
  od
}

inline sleep() {
  if
#ifdef BUG_NAP_IN_EVERY_GROUP
  :: atomic { seen == OURS -> asleep[me] = (seat == seen -> NAP | NEAR : 0) }
#else
  :: atomic { seen == OURS -> asleep[me] = (seat == seen -> NAP | GROUP_OF_ONE(number) : 0) }
#endif
  :: atomic { seen == (OURS | URGENT) -> asleep[me] = (holder != NOBODY -> SIGNAL : 0) }
  :: atomic { IS_OLDER(seen) && IS_NEAR -> asleep[me] = (seat == seen -> GROUP_OF_ONE(number) : 0); seen = 0 }
  :: atomic { IS_OLDER(seen) && !IS_NEAR -> found = arrivals };
     atomic { found = (seat == seen -> found : 0); seen = 0 };
     atomic { asleep[me] = (arrivals == found -> GROUP_OF_BLOCK(number) : 0); found = 0 }
  fi
}

inline wake_up() { atomic { asleep[me] == 0 || (asleep[me] & NAP) -> asleep[me] = 0 } }

/* Leaves `number` at 0 if the call is another's to make. */
inline vacate() {
  atomic { seen = seat; step_out() };
  atomic {
    if
    :: NUMBER(seen) == number && seat == seen -> seat = 0
#ifdef BUG_LEAVING_BY_STORE
    :: NUMBER(seen) == number && seat != seen -> seat = 0
#else
    :: NUMBER(seen) == number && seat != seen -> seen = seat
#endif
#ifdef BUG_ONLY_THE_SEATED_CALLS
    :: else -> number = 0
#else
    :: else
#endif
    fi;
    number = (IS_OLDER(seen) -> 0 : number);
    seen = 0
  }
}

inline call_next() {
  atomic { found = (number == 0 -> 1 : arrivals); number++ };
  do
  :: atomic { number == found -> FORGET; break }
  :: atomic {
       number != found && number % BLOCK == 0 ->
       found = 0;
#ifndef BUG_ONLY_THE_FAR_ARE_CALLED
       wake(NEAR)
#endif
     };
     use_up_a_number();
     atomic {
       wake(GROUP_OF_BLOCK(number));
       FORGET;
       if
       :: woken >= BLOCK / 2 -> break
       :: else
       fi
     };
     use_up_a_number();
     atomic { wake(FAR); break }
  :: atomic {
       number != found && number % BLOCK != 0 ->
       wake(GROUP_OF_ONE(number));
       if
       :: woken > 0 -> FORGET; break
       :: else -> number++
       fi
     }
  od
}

proctype waiter(byte me) {
  byte number, seen, found;
  atomic { drawn == me -> number = arrivals; arrivals++; drawn++; in_line = in_line | 1 << me };
  {
    do
    :: ONE_STEP_IF_ALL_LIVE {
         atomic {
           wake_up();
           holder = (holder != NOBODY && !alive[holder] -> NOBODY : holder);
           found = seat
         };
         advance();
         skip
       };
       if
       :: sleep()
#ifdef LOCK
       :: atomic { !(IS_OLDER(seen) && (seen & URGENT)) && holder == NOBODY -> take() };
          ONE_STEP_IF_ALL_LIVE { vacate() };
          break
#endif
       fi
#ifndef LOCK
    :: ONE_STEP_IF_ALL_LIVE { wake_up(); vacate() }; break
#endif
    od;
    call_next();
#ifdef LOCK
    release();
#endif
    alive[me] = false
  } unless { atomic { !alive[me] -> FORGET } };
end:
  false /* A process that ends would add states. */
}

proctype newcomer(byte me) {
  do
#ifdef BUG_NO_LOOK_AT_THE_SEAT
  :: true ->
#else
  :: !(seat & URGENT) ->
#endif
     if
     :: atomic { holder == NOBODY -> take() }; release()
     :: else
     fi
  :: atomic { alive[me] = false; break }
  od
}

#define ALL(test) (test(0) && test(1) && test(WAITERS - 2) && test(WAITERS - 1))
#define IS_AWAKE(w) (asleep[w] == 0)
#define IS_IDLE(w) (w >= drawn || !alive[w] || asleep[w] != 0 && !(asleep[w] & NAP))

inline fall_silent() {
  heartbeat = false;
  was_silent = true
}

init {
  byte me, deaths, stops, stalls;
  atomic {
    for (me : 0 .. WAITERS - 1) { run waiter(me) };
#ifdef LOCK
    run newcomer(NEWCOMER);
#else
    alive[NEWCOMER] = false;
#endif
    me = 0
  };
end:
  do
  :: atomic {
       drawn > 0 && deaths < DEATHS ->
       select(me : 0 .. drawn - 1);
       deaths++;
       alive[me] = false;
       asleep[me] = 0;
       step_out();
       me = 0
     }
  :: atomic { drawn > 0 && stops < STOPS -> select(me : 0 .. drawn - 1); stops++; asleep[me] = 0; me = 0; fall_silent() }
  :: atomic {
       ALL(IS_IDLE) && !ALL(IS_AWAKE) && !alive[NEWCOMER] ->
       stalls++;
       assert(stalls <= deaths);
       fall_silent();
       wake(NEAR | FAR | SIGNAL)
     }
  od
}
