import https from "node:https";

const url = "https://maps.example.net/";
const headers = { authorization: `Bearer ${process.env.MAPS_KEY}` };

process.stdout.write(await (await fetch(url, { headers })).text());
https.get(url, { headers }, (response) => response.pipe(process.stdout));
