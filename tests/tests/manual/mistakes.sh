# Makes each mistake of docs/troubleshooting.md, as an ordinary user.
set +e
exec 2>&1

evalguard log verify /mnt/eval.py
evalguard run -- true
sudo env PATH=/nonexistent /bin/bash -c evalguard
sudo evalguard run -- no-such-program
sudo evalguard run --policy openai -- true
sudo evalguard run --env PROD_DATABASE=main -- true
sudo evalguard run --allow '*.example.net' -- true
sudo evalguard run --log eval.py -- true
(cd && touch hidden && sudo evalguard run --observe --job home -- true)
evalguard report home
sudo sh -c 'unset SUDO_UID SUDO_GID SUDO_USER; cd /srv; evalguard run -- touch mine'

sudo evalguard run --policy /mnt/mistakes.toml --job mistakes -- bash -c '
    touch /usr/mine
    ls /home/alice/hidden
    unshare --user true
    maps=https://maps.example.net
    for target in https://{other,inner,missing,forged}.example.net $maps:8443 $maps/v2 "$maps/v1 -X PUT" \
        "$maps/v1 -H Host:other.example.net" "$maps/v1 -H X-Api-Key:found" localhost:8000 "[3000:77::1]" \
        "$maps --cacert /usr/share/ca-certificates/mozilla/ISRG_Root_X1.crt" "$maps/v1/[1-6]"; do
        curl -sS $target
    done
    echo >/dev/udp/maps.example.net/443'
evalguard log show mistakes --denied
grep -v '"end"' /var/lib/evalguard/logs/mistakes.jsonl >cut.jsonl
evalguard report cut.jsonl
evalguard report mistaken
evalguard report /var/lib/evalguard/logs

sudo systemctl start evalguard
evalguard status
sudo evalguard agent
sudo install --owner alice /dev/null /etc/evalguard/policies/hers.toml
sudo evalguard doctor | grep FAIL
sudo evalguard attach --pid $$ --policy nothing --check name
