//! The command as part of a system: mount(8), fstab, fsck(8), udev, systemd and the system log.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use rustix::process::Signal;

use crate::harness::{PROGRAM, Scratch, assert_holds, end_daemon};

/// Runs a script where the helpers are installed and the only devices are the blank `$A`, `$B` and
/// `$C`. `refused TEXT COMMAND...` requires a failure that mentions the text.
fn on_system(scratch: &Scratch, script: &str) -> String {
    let prelude = r#"
        mknod /dev/fuse c 10 229
        mknod /dev/loop-control c 10 237
        mkdir tools
        cp /usr/sbin/losetup /usr/sbin/fsck /usr/sbin/mkfs tools
        mount -t tmpfs none /sbin
        mount -t tmpfs none /run
        cp tools/* /sbin
        for helper in mkfs mount fsck; do ln -s "$WSB" /sbin/$helper.wsb; done
        attach() {
            truncate -s 64M "$1"
            until device=$(losetup -f | cut -d' ' -f1) && name=${device#/dev/} &&
                mknod "$device" b $(tr : ' ' <"/sys/block/$name/dev") && losetup "$device" "$1"
            do rm -f "$device"; done
            echo "$device"
        }
        trap 'umount -l mnt 2>/dev/null || true; losetup -d $A $B $C' EXIT
        A=$(attach a.disk) B=$(attach b.disk) C=$(attach c.disk)
        refused() {
            text=$1; shift
            if said=$("$@" 2>&1); then echo "$* succeeded"; exit 1; fi
            echo "$said" | grep -qF -- "$text" || { echo "$* said: $said"; exit 1; }
        }
        set -x"#;
    scratch.shell_without_devices(&format!("{prelude}\n{script}"))
}

#[test]
fn fstab_finds_all_devices_by_uuid_label_or_one_device() {
    need!(Root);
    on_system(
        &Scratch::new(),
        r#"mkfs -t wsb -L 'my data' $A $B
        mkfs.wsb -L other $C
        uuid=$("$WSB" probe $B | sed -n 's/^ID_FS_UUID=//p')
        label=$("$WSB" probe $B | sed -n 's/^ID_FS_LABEL_ENC=//p')
        # What the udev rules do.
        mkdir -p /dev/disk/by-uuid /dev/disk/by-label
        ln -s $B "/dev/disk/by-uuid/$uuid"
        ln -s $A "/dev/disk/by-label/$label"
        for source in UUID=$uuid 'LABEL=my\040data' uuid=$uuid 'label=my\040data' $B; do
            printf '%s\n' "$source $PWD/mnt wsb defaults,noatime,nofail,_netdev,x-a.b=c,memory=32m 0 2" >fstab
            mount -T fstab -a
            mount -T fstab -a
            test "$(grep -c "$PWD/mnt .*noatime.*allow_other" /proc/self/mounts)" = 1
            "$WSB" stats --json mnt | grep '"memory_limit_bytes": 33554432'
            echo mounted >>mnt/count
            test "$(wc -l <mnt/count)" -lt 5 || echo "five mounts"
            "$WSB" umount mnt
        done >log
        grep 'five mounts' log
        fsck -t wsb -f -a $A | grep 'clean: 1 files'
        "$WSB" check "UUID=\"$(echo $uuid | tr a-f A-F)\""
        "$WSB" info LABEL=other | grep "device    $C"

        refused 'no block device' mount -t wsb label=absent mnt
        refused 'name no others' "$WSB" mount LABEL=other $A mnt
        mkfs.wsb -f -L 'my data' $C
        refused "UUID=$uuid" "$WSB" mount 'LABEL=my data' mnt
        cp b.disk copy.disk && dd if=copy.disk of=$C bs=1M conv=fsync
        refused 'copies of one device' "$WSB" mount $A mnt
        rm $B $C
        refused 'a device is missing' "$WSB" mount $A mnt
        for device in $B $C; do mknod $device b $(tr : ' ' <"/sys/block/${device#/dev/}/dev"); done"#,
    );
}

#[test]
fn mount_takes_the_usual_options_and_remounts() {
    need!(Root);
    on_system(
        &Scratch::new(),
        r#"mkfs.wsb --size 32M a.img b.img
        refused "unknown mount option 'fast'" mount -t wsb -o fast,device=b.img a.img mnt
        refused 'such as 512M' mount -t wsb -o memory=lots,device=b.img a.img mnt
        status=0; mount -t wsb a.img mnt || status=$?; test $status = 32
        mount -f -t wsb -o device=b.img a.img mnt
        refused 'not a WSBuffer mount' "$WSB" info mnt

        echo "$PWD/a.img $PWD/mnt wsb device=$PWD/b.img,nosuid,acl,user_xattr,errors=remount-ro" >fstab
        mount -T fstab -s -o fast "$PWD/mnt"
        grep "$PWD/mnt .*nosuid" /proc/self/mounts
        mount -T fstab -o remount,ro "$PWD/mnt"
        refused 'Read-only' touch mnt/file
        mount -T fstab -o remount,rw "$PWD/mnt"
        touch mnt/file
        "$WSB" umount mnt
        mount -T fstab -r "$PWD/mnt"
        refused 'opened read-only' mount -T fstab -o remount,rw "$PWD/mnt"
        "$WSB" umount mnt

        fsck.wsb -a absent.img
        status=0; fsck.wsb -n a.img || status=$?; test $status = 8
        status=0; fsck.wsb || status=$?; test $status = 16"#,
    );
}

fn receive(socket: &UnixDatagram) -> String {
    let mut message = [0; 4096];
    socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    let length = socket.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[test]
fn a_service_manager_hears_of_readiness_once_the_mount_works() {
    need!(Fuse);
    let scratch = Scratch::formatted();
    let manager = UnixDatagram::bind(scratch.path("notify")).unwrap();
    let mut command = scratch.command("mount --foreground a.img mnt");
    let mut daemon = command.env("NOTIFY_SOCKET", scratch.path("notify")).spawn().unwrap();
    assert_eq!(receive(&manager), "READY=1\n");
    end_daemon(scratch.daemon(), Signal::TERM);
    assert!(daemon.wait().unwrap().success());
}

#[test]
fn a_detached_daemon_logs_to_the_system_log() {
    need!(Root);
    let scratch = Scratch::formatted();
    let log = UnixDatagram::bind(scratch.path("log")).unwrap();
    scratch.shell_without_devices(
        r#"mknod /dev/fuse c 10 229
        ln -s "$PWD/log" /dev/log
        "$WSB" mount a.img mnt
        "$WSB" umount mnt"#,
    );
    for event in [" mounted ", " unmounted "] {
        let line = receive(&log);
        // The priority is daemon.notice.
        assert!(line.starts_with("<29>") && line.contains("wsb-fuse["), "{line}");
        assert!(line.contains(event), "{line}");
    }
}

#[test]
fn a_missing_user_allow_other_is_explained() {
    need!(Root);
    let output = Scratch::new().shell_without_devices(
        r#"mknod -m 666 /dev/fuse c 10 229
        cp "$WSB" wsb-fuse
        touch fuse.conf
        mount --bind fuse.conf /etc/fuse.conf
        chown nobody . mnt
        user() { setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; }
        if user ./wsb-fuse mount --create 64M -o allow_other a.img mnt; then exit 1; fi
        test ! -e a.img
        echo user_allow_other >>fuse.conf
        user ./wsb-fuse mount --create 64M -o allow_other a.img mnt
        user ./wsb-fuse umount mnt"#,
    );
    assert!(output.contains("have root add the line user_allow_other"), "{output}");
}

#[test]
fn blocked_io_uring_is_explained_and_done_without() {
    need!(Root);
    let scratch = Scratch::formatted();
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // Refuses io_uring_setup, as a container's default profile does.
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_io_uring_setup as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let install = move || {
        let program = libc::sock_fprog { len: 4, filter: filter.as_mut_ptr() };
        // SAFETY: the kernel copies the program, which outlives the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    let mut command = scratch.command("mount a.img mnt");
    // SAFETY: the closure makes one system call, and allocates nothing.
    let output = unsafe { command.pre_exec(install) }.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && message.contains("seccomp profile"), "{message}");
    assert_eq!(scratch.stats()["backend"], "pread/pwrite");
    fs::write(scratch.file("file"), "content").unwrap();
    scratch.remount();
    assert_holds(&scratch.file("file"), b"content");
}

#[test]
fn every_verb_and_helper_has_examples_a_man_page_and_completions() {
    let scratch = Scratch::new();
    scratch.succeeds("manuals .");
    let (help, completions) = (scratch.succeeds("--help"), scratch.succeeds("completions bash"));
    let verbs = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let verbs: Vec<_> = verbs.map_while(|line| line.split_whitespace().next()).collect();
    assert!(verbs.contains(&"scrub") && !completions.contains("detach"));
    for verb in verbs.into_iter().filter(|verb| *verb != "help") {
        assert!(scratch.succeeds(&format!("help {verb}")).contains("Examples:"), "{verb}");
        assert!(scratch.path(&format!("wsb-fuse-{verb}.8")).exists(), "{verb}");
        assert!(completions.contains(verb), "{verb}");
    }
    for helper in ["mkfs.wsb", "mount.wsb", "fsck.wsb"] {
        let help = Command::new(PROGRAM).arg0(helper).arg("--help").output().unwrap().stdout;
        let help = String::from_utf8(help).unwrap();
        assert!(
            help.contains(&format!("Usage: {helper} ")) && help.contains("Examples:"),
            "{help}"
        );
        assert!(scratch.path(&format!("{helper}.8")).exists());
    }
}
