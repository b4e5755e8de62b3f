import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

public class Clients {
    public static void main(String[] arguments) throws Exception {
        var uri = URI.create("https://maps.example.net/");
        var bearer = "Bearer " + System.getenv("MAPS_KEY");

        var request = HttpRequest.newBuilder(uri).header("Authorization", bearer).build();
        System.out.print(HttpClient.newHttpClient().send(request, BodyHandlers.ofString()).body());

        var connection = uri.toURL().openConnection();
        connection.setRequestProperty("Authorization", bearer);
        connection.getInputStream().transferTo(System.out);
    }
}
